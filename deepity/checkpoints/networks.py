"""A snapshot of a network as a file's description and arrays, and back."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from deepity.checkpoints.files import Arrays, Description, FilePath, write
from deepity.checkpoints.snapshots import Design, Progress, Snapshot
from deepity.checkpoints.values import NETWORKS, Decoder, Encoder, known
from deepity.graphs.graph import Graph
from deepity.memory import require_memory


def save(snapshot: Snapshot, path: FilePath) -> None:
    encoder = Encoder()
    description, variables = described(snapshot, encoder)
    write(path, description, variables | encoder.arrays)


def snapshot_in(
    description: Description, arrays: Arrays, custom: Mapping[str, Any] | Iterable[Any]
) -> Snapshot:
    decoder = Decoder(arrays, custom)
    decoder.require(description["custom"])
    kind = _network_class(description["network"], decoder)
    progress = progress_in(description, arrays, decoder)
    return Snapshot(kind, _design_in(description, decoder), progress, description["fuse"])


def described(snapshot: Snapshot, encoder: Encoder) -> tuple[Description, Arrays]:
    """A network's description, and its variables."""
    kind, design, progress = snapshot.kind, snapshot.design, snapshot.progress
    is_built_in = NETWORKS.get(kind.__name__) is kind
    description = {
        "network": kind.__name__ if is_built_in else encoder.value(kind),
        "graph": {
            "nodes": [encoder.fields(vars(node)) for node in design.graph.nodes.values()],
            "edges": [encoder.fields(vars(edge)) for edge in design.graph.edges.values()],
        },
        **encoder.fields({name: x for name, x in vars(design).items() if name != "graph"}),
        "fuse": snapshot.fuse,
        "options": encoder.fields(progress.options),
        "state": encoder.fields(progress.attributes),
        "random_state": progress.random_state,
        "variables": list(progress.variables),
        "custom": list(encoder.custom),
    }
    return description, dict(progress.variables)


def progress_in(description: Description, arrays: Arrays, decoder: Decoder) -> Progress:
    return Progress(
        decoder.fields(description["options"]),
        {name: arrays[name] for name in description["variables"]},
        description["random_state"],
        decoder.fields(description["state"]),
        is_configured=True,
        is_trained=True,
    )


def _network_class(encoded: Any, decoder: Decoder) -> Any:
    if not isinstance(encoded, str):
        return decoder.supplied_class(encoded["custom"])
    return known(encoded, NETWORKS)


def _design_in(description: Description, decoder: Decoder) -> Design:
    graph = Graph()
    for node in description["graph"]["nodes"]:
        graph.node(**decoder.fields(node))
    for edge in map(decoder.fields, description["graph"]["edges"]):
        name, keyed = edge["name"], edge.pop("layers")
        graph.connect(edge.pop("source"), edge.pop("target"), *(x for _, x in keyed), **edge)
        graph.edges[name] = replace(graph.edges[name], layers=keyed)
    units = sum(math.prod(node.shape) for node in graph.nodes.values())
    require_memory(f"its network of {units:,} units", units * 64, "")
    names = ("layers", "inputs", "outputs", "schedule", "dtype", "batch_size")
    return Design(graph, **decoder.fields({name: description[name] for name in names}))
