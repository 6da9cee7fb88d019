"""Networks from PyTorch modules. PyTorch is imported only when one is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from deepity.errors import refuse
from deepity.networks.network import Network
from deepity.networks.pcn import PCN
from deepity.networks.pretrained import with_weights

__all__ = ["from_torch"]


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
    from deepity.interop.importing import has_double_weights, imported

    graph, inputs, outputs = imported(module, example, states)
    refuse(["dist"] * ("dist" in keywords), "would draw weights, but the module gives them all.")
    weights = module.state_dict()
    if has_double_weights(module):
        keywords.setdefault("dtype", "float64")
    return with_weights(network, graph, weights, inputs=inputs, outputs=outputs, **keywords)
