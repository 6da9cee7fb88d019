"""A PyTorch module as a graph, checked against the module itself."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from deepity.compiler.ir.node import tracing
from deepity.errors import one_of
from deepity.graphs.graph import Graph
from deepity.interop.partition import calls_behind, graph_of, unused_name
from deepity.interop.recording import Recording, tensors_in
from deepity.layers.imported import values_read
from deepity.networks.pcn import PCN

TOLERANCE = 1e-4  # of the largest output
MOST_CHECKED = 4  # samples

Arrays = dict[str, torch.Tensor]


def imported(
    module: nn.Module, example: Any, states: Sequence[str] | None
) -> tuple[Graph, list[str], list[str]]:
    """The graph, its inputs and its outputs."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}.")
    module = copy.deepcopy(module).cpu()  # running it may move its buffers
    inputs = _inputs(module, example)
    # The check then has other values and another batch size than the recording had.
    others = {name: _shuffled(x, 3 if len(x) != 3 else 5) for name, x in inputs.items()}
    with tracing(), torch.enable_grad(), torch.random.fork_rng([]):
        recorded = copy.deepcopy(module)
        with Recording(recorded, others) as recording:
            results = _outputs(recorded(*others.values()))
    outputs = {recording.batch_name(x) or "": name for name, x in results.items()}
    if not results or len(outputs) < len(results) or not outputs.keys().isdisjoint(("", *inputs)):
        raise ValueError("The module must give batches of its own, each computed from its input.")
    calls = calls_behind(recording.calls, outputs)

    nodes = dict(outputs)
    for name, value in _states(module, recording, states, list(outputs)):
        nodes.setdefault(value, unused_name(name, [*inputs, *nodes.values()]))
    shapes = {name: x.dims for name, x in recording.values.items()}
    graph = graph_of(calls, shapes, recording.weights, list(inputs), nodes)
    _check(graph, module, inputs, list(results))
    return graph, list(inputs), list(results)


def has_double_weights(module: nn.Module) -> bool:
    return any(x.dtype == torch.float64 for x in module.parameters())


def _inputs(module: nn.Module, example: Any) -> Arrays:
    dtype = next((x.dtype for x in module.parameters()), torch.float32)
    given = example if isinstance(example, tuple) else (example,)
    arrays = [torch.as_tensor(x).detach().cpu()[:MOST_CHECKED] for x in given]
    if not arrays or any(x.ndim < 2 or not x.numel() for x in arrays):
        raise ValueError("example must be a batch of inputs, (batch, ...), or a tuple of them.")
    names = ["input"] if len(arrays) == 1 else [f"input{i}" for i in range(len(arrays))]
    return {
        name: x.to(dtype) if x.is_floating_point() else x
        for name, x in zip(names, arrays, strict=True)
    }


def _outputs(result: Any) -> Arrays:
    found = tensors_in(result)
    return {"output": found.popitem()[1]} if len(found) == 1 else found


def _shuffled(x: torch.Tensor, count: int) -> torch.Tensor:
    places = np.random.default_rng(0).integers(x.numel(), size=(count, *x.shape[1:]))
    return x.reshape(-1)[torch.from_numpy(places)]


def _states(
    module: nn.Module, recording: Recording, names: Sequence[str] | None, outputs: list[str]
) -> list[tuple[str, str]]:
    """Each submodule that has a state, with each value that it gave."""
    results = recording.results

    def blocks(parent: nn.Module, prefix: str) -> Iterator[str]:
        """It looks inside those that give no batch, such as a ModuleList."""
        for name, child in parent.named_children():
            if list(child.parameters()):
                name = prefix + name
                yield from [name] if name in results else blocks(child, f"{name}.")

    def has_weights_after(value: str) -> bool:
        following = {value}
        for call in calls_behind(recording.calls, outputs):
            if following.intersection(read := values_read(call)):
                if any(name in recording.weights for name in read):
                    return True
                following.add(call[0])
        return False

    if names is None:
        found = ((name, value) for name in blocks(module, "") for value in results[name])
        return [(name, value) for name, value in found if has_weights_after(value)]
    names = [names] if isinstance(names, str) else names
    called = [name for name in results if name]
    return [(x, value) for x in names for value in results[one_of("submodule", x, called)]]


def _check(graph: Graph, module: nn.Module, inputs: Arrays, outputs: list[str]) -> None:
    net = PCN(graph, inputs=list(inputs), outputs=outputs)
    net.load_state_dict(module.state_dict())
    found: Any = net.predict(inputs)
    with torch.no_grad():
        given = (x.float() if x.is_floating_point() else x for x in inputs.values())
        expected = _outputs(module.float().eval()(*(x.clone() for x in given)))
    for name, x in expected.items():
        ours = found[name] if isinstance(found, Mapping) else found
        error = np.abs(ours - x.numpy()).max() if ours.shape == x.shape else np.inf
        if not error <= TOLERANCE * (size := float(x.abs().max())):
            raise ValueError(
                f"The imported network's {name!r} is off by {error:.3g} in {size:.3g}. The module "
                "may depend on the batch's size, draw random numbers, change a view in place, or "
                "branch on its mode; in the last case, call module.eval() first."
            )
