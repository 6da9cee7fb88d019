"""The interpreter on PyTorch's tensors, in forms that its autograd and its exporter follow."""

from __future__ import annotations

from typing import Any

import torch

from deepity.backends.base import Array, Backend, Runner, Workspace
from deepity.backends.interpreter import ArrayWorkspace, Run
from deepity.compiler.ir.node import Node
from deepity.compiler.ir.program import Program
from deepity.compiler.ir.tables import Window
from deepity.compiler.trace import elementwise as ew
from deepity.compiler.trace import structured as st


class TorchBackend(Backend):
    def workspace(self, dtype: str) -> Workspace:
        return TorchWorkspace(torch, None, dtype)


class TorchWorkspace(ArrayWorkspace):
    def asarray(self, array: Array) -> Array:
        if isinstance(array, torch.Tensor):
            return array.to(self.device, self.real)
        return torch.tensor(array, dtype=self.real, device=self.device)

    def matrix_of(self, x: torch.Tensor) -> torch.Tensor:
        """A weight as it is stored."""
        shape = tuple(x.shape)
        matrix = x.permute(tuple(reversed(range(x.ndim)))).reshape(-1, shape[0] if shape else 1)
        order = self.row_orders.get(shape)
        return matrix[torch.tensor(order.array[:, 0])] if order else matrix

    def runner(self, program: Program) -> Runner:
        def run(arguments: Any) -> dict[str, Array]:
            is_exporting = torch.compiler.is_exporting()  # when there are no values to look at
            stops_early = any(stage.running for stage in program.stages)
            if is_exporting and (stops_early or "curvature" in program.results):
                raise ValueError(
                    "An exported network cannot choose its own rate or number of steps. Call "
                    "set_inference_rate, and then to_torch(steps=...)."
                )
            results = _TorchRun(self, arguments).results(program)
            if is_exporting:
                return results | {"invalid": 0}
            return {name: x if x.ndim else x.detach() for name, x in results.items()}

        return run


class _TorchRun(Run):
    def exported(self, node: Node) -> Array:
        return self.value(node).reshape(self.plain_shape(node))

    def compute(self, node: Node, x: Array, *others: Array) -> Array:
        match node.op:
            case ew.stop_gradient:
                return x.detach()
            case ew.erf | ew.sigmoid | ew.sigmoid_from:
                # Their formulas have no gradient at zero, or far from it.
                return getattr(torch, node.op.base.name)(x)
            case ew.larger:
                return torch.where(x <= others[0], others[0], x)
            case ew.smaller:
                return torch.where(x >= others[0], others[0], x)
            case st.product if node.window == Window(node.window.size):
                return x @ others[0]
            case st.product | st.depthwise if not node.window.transposed:
                return _convolved(x, others[0], node.window, node.op is st.depthwise)
        return super().compute(node, x, *others)


def _convolved(x: Array, weights: Array, window: Window, is_depthwise: bool) -> Array:
    """Patches of a large image would take many times its memory."""
    channels, outputs = x.shape[-1], weights.shape[-1]
    images = x.reshape(-1, *window.size[::-1], channels).permute(0, 3, 2, 1)
    kernels = weights.reshape(*window.kernel[::-1], -1, outputs).permute(3, 2, 1, 0)
    settings = window.stride, window.padding, window.dilation, channels if is_depthwise else 1
    y = torch.nn.functional.conv2d(images, kernels, None, *settings)
    return y.permute(0, 3, 2, 1).reshape(-1, window.outputs, outputs)
