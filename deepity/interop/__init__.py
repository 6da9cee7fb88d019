"""Networks from PyTorch modules. PyTorch is imported only when one is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from deepity.errors import refuse
from deepity.networks.network import Network
from deepity.networks.pcn import PCN

__all__ = ["from_torch"]

_OF_THE_CONSTRUCTOR = ("schedule", "device", "dtype", "fuse", "batch_size")
_CHANGING_THE_FUNCTION = ("use_mu_pc_scaling", "use_residual_connections")


def from_torch(
    module: Any,
    example: Any,
    states: Sequence[str] | None = None,
    network: type[Network[Any]] = PCN,
    **keywords: Any,
) -> Any:
    """A network that computes what `module` does, with a copy of its weights under their keys.

    `example` is a batch of inputs, or a tuple of batches. `states` names the submodules after
    which a state sits; by default, each top-level one that has weights. `keywords` are those of
    the network's constructor and of its `configure`.
    """
    from deepity.interop.importing import imported

    graph, inputs, outputs = imported(module, example, states)
    settings = {name: keywords.pop(name) for name in _OF_THE_CONSTRUCTOR if name in keywords}
    net = network(graph, inputs=inputs, outputs=outputs, **settings)
    options = type(net.options).named(vars(net.options) | keywords)
    refuse(
        [name for name in (*_CHANGING_THE_FUNCTION, "dist") if getattr(options, name, None)],
        "would not leave the module's weights and function as they are.",
    )
    net.configure(**keywords).load_state_dict(module.state_dict())
    return net
