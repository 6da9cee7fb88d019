"""A network's `predict` as a PyTorch module."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from deepity.backends.pytorch import TorchBackend


class TorchModule(nn.Module):
    """Its parameters and buffers are a network's, under the same keys.

    It takes a batch for each input, and gives one for the output, or a dict of them.
    """

    def __init__(self, network: Any, keys: Mapping[str, str], steps: int | None) -> None:
        """`network` becomes its own. `keys` gives the parameter that each key holds."""
        super().__init__()
        self._network, self._steps = network, steps
        weights, made = network.state_dict(), dict[str, Any]()
        for key, original in keys.items():
            *path, name = key.split(".")
            owner: nn.Module = self
            for part in path:
                if part not in dict(owner.named_children()):
                    owner.add_module(part, nn.Module())
                owner = owner.get_submodule(part)
            x = torch.tensor(weights[key])
            if original in network.wiring.buffers:
                owner.register_buffer(name, made.setdefault(original, x))
            else:
                owner.register_parameter(name, made.setdefault(original, nn.Parameter(x)))
        network._executor.fuse = True  # or it would insist on the NumPy interpreter
        network.to(TorchBackend())

    def forward(self, *inputs: torch.Tensor) -> Any:
        network = self._network
        wiring, executor = network.wiring, network._executor
        shapes = [wiring.shapes[name] for name in wiring.inputs]
        if [x.shape[1:] for x in inputs] != shapes:
            found = [tuple(x.shape) for x in inputs]
            raise ValueError(f"It takes batches of samples of {shapes}, not arrays of {found}.")
        batch = {
            f"clamp/{name}": x.reshape(-1, math.prod(x.shape[1:]))
            for name, x in zip(wiring.inputs, inputs, strict=True)
        }
        weights = self.state_dict(keep_vars=True)
        with executor.lock:
            workspace, own = executor.workspace, executor.workspace.variables
            workspace.device = inputs[0].device
            workspace.variables = {name: workspace.asarray(x) for name, x in own.items()}
            try:
                for key in wiring.parameters:
                    workspace.variables[key] = workspace.matrix_of(workspace.asarray(weights[key]))
                results = network._outputs(batch, self._steps)
            finally:
                workspace.variables = own
        outputs = {x: results[f"state/{x}"].reshape(-1, *wiring.shapes[x]) for x in wiring.outputs}
        return outputs if len(outputs) > 1 else outputs[wiring.outputs[0]]
