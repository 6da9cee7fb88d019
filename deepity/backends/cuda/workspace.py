"""Variables on a GPU, for generated kernels or for the interpreter."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from deepity.backends.base import Array, Backend, Runner, Workspace
from deepity.backends.cuda.layout import padded
from deepity.backends.cuda.runner import GraphRunner
from deepity.backends.interpreter import ArrayWorkspace
from deepity.compiler.ir.node import Kind
from deepity.compiler.ir.program import Program
from deepity.compiler.pipeline import planned
from deepity.compiler.trace.tensor import matrix_type

if TYPE_CHECKING:
    from deepity.backends.cuda.device import Device

DATA_SHARE = 0.25  # of the free memory, which one array of a data set may take


@dataclass(frozen=True)
class CUDABackend(Backend):
    """GPU number `index`. Without `fuse`, the plain interpreter runs on it."""

    index: int = 0
    fuse: bool = True

    def workspace(self, dtype: str) -> Workspace:
        try:
            from deepity.backends.cuda.device import Device
        except ImportError as error:
            raise ImportError(f'device="cuda" needs CuPy ({error}). {_cupy_repair()}') from error
        return (CUDAWorkspace if self.fuse else CuPyInterpreter)(Device(self.index), dtype)


def _cupy_repair() -> str:
    """Every build of CuPy unpacks into the same folder, so adding a second breaks both."""
    from importlib.metadata import packages_distributions

    choice = (
        'pip install "cupy-cuda13x[ctk]"; or "cupy-cuda12x[ctk]" if nvidia-smi shows CUDA 12, or '
        "the GPU's compute capability is under 7.5 (as a V100's or a P100's is)."
    )
    if installed := " ".join(sorted(set(packages_distributions().get("cupy", ())))):
        return f"What is installed does not load. Run pip uninstall {installed}, and then {choice}"
    return f"Run {choice}"


class _OnGPU(Workspace):
    """How arrays reach a GPU and leave it."""

    queue_depth = 64

    def __init__(self, device: Device, dtype: str) -> None:
        super().__init__(dtype)
        self.device = device

    def asarray(self, array: Array) -> Array:
        with self.device.current():
            return self.device.asarray(array, self.dtype)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        with self.device.current():
            return np.asarray(self.device.download(array))

    def on_device(self, values: Any) -> Array | None:
        return self.device.adopted(values)

    def resident(self, array: Array) -> Array:
        # Its samples will be picked out by CuPy, which works on the current GPU.
        fits = self.device.is_current and array.nbytes <= DATA_SHARE * self.free_memory()
        return self.device.asarray(array, array.dtype) if fits else array

    def free_memory(self) -> float:
        with self.device.current():
            return self.device.free_memory()


class CUDAWorkspace(_OnGPU):
    def __init__(self, device: Device, dtype: str) -> None:
        super().__init__(device, dtype)
        self.low_precision = dtype == "mixed" and device.limits.tensor_cores
        self.variables: dict[str, Array] = {}

    def store(self, name: str, matrix: NDArray[Any]) -> None:
        array = padded(matrix, self.dtype)
        with self.device.current():
            if name not in self.variables:
                self.variables[name] = self.device.empty(array.shape, self.dtype)
            self.device.write(self.variables[name], array)

    def fetch(self, name: str) -> NDArray[Any]:
        width = matrix_type(Kind.SHARED, self.shapes[name]).width
        return self.to_numpy(self.variables[name])[:, :width]

    def runner(self, program: Program) -> Runner:
        return GraphRunner(self, planned(program))


class CuPyInterpreter(_OnGPU):
    def __init__(self, device: Device, dtype: str) -> None:
        super().__init__(device, dtype)
        with device.current():
            self.plain = ArrayWorkspace(device.xp, None, dtype)

    def store(self, name: str, matrix: NDArray[Any]) -> None:
        with self.device.current():
            self.plain.store(name, matrix)

    def fetch(self, name: str) -> NDArray[Any]:
        return self.to_numpy(self.plain.variables[name])

    def runner(self, program: Program) -> Runner:
        plain = self.plain.runner(program)

        def run(arguments: Mapping[str, Any]) -> dict[str, Array]:
            with self.device.current():
                return plain(arguments)

        return run
