"""Saving and loading networks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from deepity.backends.base import Backend
from deepity.checkpoints.files import (
    Arrays,
    CheckpointError,
    Description,
    FilePath,
    read,
    refusing,
    write,
)
from deepity.checkpoints.values import NETWORKS, Decoder, Encoder, built_in
from deepity.graphs.graph import Graph
from deepity.memory import require_memory
from deepity.networks.devices import backend_for
from deepity.networks.snapshot import Design, Progress

if TYPE_CHECKING:
    from deepity.networks.network import Network


def save(net: Network[Any], path: FilePath) -> None:
    encoder = Encoder()
    description, variables = described(net, encoder)
    write(path, description, variables | encoder.arrays)


def load(
    path: FilePath,
    device: str | Backend = "cpu",
    custom: Mapping[str, Any] | Iterable[Any] = (),
    fuse: bool | None = None,
) -> Any:
    """The network in this file, with its training state, on `device`.

    A file holds no code. `custom` supplies the classes and functions of your own that the network
    uses, as a list or by name. `fuse` is as it was saved, unless it is given.
    """
    description, arrays = read(path)
    fuse = bool(description.get("fuse")) if fuse is None else fuse
    backend_for(device, fuse)  # a bad device is no fault of the file's
    decoder = Decoder(arrays, custom)
    with refusing(path):
        decoder.require(description["custom"])
        kind = _network_class(description["network"], decoder)
        progress = progress_in(description, arrays, decoder)
        return kind._assembled(_design_in(description, decoder), progress, device, fuse)


def described(net: Network[Any], encoder: Encoder) -> tuple[Description, Arrays]:
    """A network's description, and its variables."""
    with net._lock:
        design, progress = net._design(), net._progress()
    kind = type(net)
    is_built_in = built_in(NETWORKS).get(kind.__name__) is kind
    description = {
        "network": kind.__name__ if is_built_in else encoder.value(kind),
        "graph": {
            "nodes": [encoder.fields(vars(node)) for node in design.graph.nodes.values()],
            "edges": [encoder.fields(vars(edge)) for edge in design.graph.edges.values()],
        },
        **encoder.fields({name: x for name, x in vars(design).items() if name != "graph"}),
        "fuse": bool(net.fuse),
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
    if encoded not in NETWORKS:
        raise CheckpointError(f"it holds a {encoded!r}, which this release lacks. Upgrade Deepity.")
    return built_in(NETWORKS)[encoded]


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
