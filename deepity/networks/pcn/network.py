"""Declaring a predictive coding network, and choosing its rule."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from deepity.backends.base import Backend
from deepity.graphs.declarations import wiring_of
from deepity.graphs.graph import Graph
from deepity.graphs.taps import Item
from deepity.layers.base import Layer
from deepity.networks.pcn.diagnosis import Diagnosing
from deepity.networks.pcn.queries import Queries
from deepity.rules.options import SETTLING_OPTIONS, PCOptions
from deepity.rules.terms import TermKey


class PCN(Diagnosing, Queries):
    """A predictive coding network, from layers, a `Graph`, or a list of widths.

    >>> from deepity import Linear, TanH
    >>> net = PCN(Linear(2, 8), TanH(), Linear(8, 1)).configure(seed=0)
    >>> net.predict([[1, -1], [1, 1]]).shape
    (2, 1)
    """

    def __init__(
        self,
        *layers: Item | Graph | Sequence[Item] | Sequence[int],
        schedule: str | None = None,
        device: str | Backend = "cpu",
        dtype: Any = "float32",
        fuse: bool = True,
        batch_size: int = 32,
        input_shape: int | Sequence[int] | None = None,
        inputs: str | Sequence[str] | None = None,
        outputs: str | Sequence[str] | None = None,
        activation: Layer | None = None,
    ) -> None:
        wiring = wiring_of(layers, input_shape, inputs, outputs, activation)
        super().__init__(wiring, schedule, device, dtype, fuse, batch_size)

    def configure(self, **options: Any) -> Self:
        """Choose how the network learns, draw its weights, and return it.

        The options are the fields of `deepity.rules.options.PCOptions`.
        """
        if options.get("rule") == "backprop":  # the control drops a preset's way of settling
            preset = self._default_options.keys() & SETTLING_OPTIONS
            options = {name: getattr(PCOptions, name) for name in preset} | options
        return super().configure(**options)

    def set_use_ipc(self, use: bool = True) -> None:
        """Incremental PC: the weights take a step whenever the states do."""
        self._use(replace(self.options, use_ipc=use))

    def set_use_epc(self, use: bool = True) -> None:
        """Error-based PC: the errors settle, and the states follow from them."""
        self._use(replace(self.options, use_epc=use))

    def set_use_momentum(self, use: bool = True, beta: float | None = None) -> None:
        """Momentum in settling. `beta` replaces `momentum_beta`."""
        beta = self.options.momentum_beta if beta is None else beta
        self._use(replace(self.options, use_momentum=use, momentum_beta=beta))

    def set_use_mu_pc_scaling(self, use: bool = True) -> None:
        """Only before `configure`."""
        self._set_before_configuring("use_mu_pc_scaling", use)

    def set_use_residual_connections(self, use: bool = True) -> None:
        """Only before `configure`."""
        self._set_before_configuring("use_residual_connections", use)

    @property
    def feedback_rate(self) -> float:
        return self.options.feedback_rate

    def set_feedback_rate(self, rate: float) -> None:
        """The learning rate of the direct feedback matrices."""
        if self.options.feedback != "direct":
            raise ValueError("feedback_rate needs feedback='direct'.")
        self.options = self.options.with_rate("feedback_rate", rate)

    @property
    def feedback_matrices(self) -> dict[Any, NDArray[Any]]:
        """Copies. Random feedback's are keyed like the weights that they stand in for. Direct
        feedback's are keyed by hidden node, or by (node, output) if there are several outputs."""
        names: dict[Any, str] = dict(self._rule.carrier_names)
        if direct := self._rule.direct:
            several = len(self.wiring.outputs) > 1
            names |= {pair if several else pair[0]: x for pair, x in direct.names.items()}
        with self._lock:
            return {key: self._ready().read(name) for key, name in names.items()}

    @property
    def precisions(self) -> dict[TermKey, NDArray[Any]]:
        """Each unit's learned precision, keyed as `Settled.errors` is."""
        names = self._rule.precision_names
        with self._lock:
            return {term.key: np.exp(self._ready().read(name)) for term, name in names.items()}

    def _set_before_configuring(self, name: str, use: Any) -> None:
        if not self._has_weights:
            self._use(replace(self.options, **{name: use}))
        elif use != getattr(self.options, name):
            raise RuntimeError(
                f"{name} cannot change once the network is configured: it changes what the "
                f"weights mean. Pass {name}={use} to configure on a new network."
            )
