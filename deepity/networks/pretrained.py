"""Making a network around weights that already mean something."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from deepity.errors import refuse
from deepity.graphs.graph import Graph
from deepity.networks.network import Network

_OF_THE_CONSTRUCTOR = ("inputs", "outputs", "schedule", "device", "dtype", "fuse", "batch_size")


def with_weights[N: Network[Any]](
    kind: type[N], graph: Graph, weights: Mapping[str, Any], **keywords: Any
) -> N:
    """`keywords` are those of its constructor and of `configure`, which a loaded one refuses."""
    settings = {name: keywords.pop(name) for name in _OF_THE_CONSTRUCTOR if name in keywords}
    net = kind(graph, **settings)
    refuse_rescaling(type(net.options).named(vars(net.options) | keywords))
    net.configure(**keywords).load_state_dict(weights, strict=False)
    return net


def refuse_rescaling(options: Any) -> None:
    names = "use_mu_pc_scaling", "use_residual_connections"
    refuse(
        [name for name in names if getattr(options, name, False)],
        "changes what weights compute, so they cannot be carried into or out of such a network.",
    )
