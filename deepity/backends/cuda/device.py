"""One GPU, through CuPy: its memory, its compiler and its launches."""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

import cupy
import numpy as np
from array_api_compat import is_torch_array
from cupy.cuda import runtime
from numpy.typing import NDArray

from deepity.backends.base import Array
from deepity.backends.cuda.executable import MEMORY_ADVICE, Gemm
from deepity.backends.cuda.layout import THREADS
from deepity.backends.cuda.routines import Limits
from deepity.backends.cuda.source import OPTIONS

_USE_CUDA_12 = 'run pip uninstall cupy-cuda13x, and then pip install "cupy-cuda12x[ctk]".'
_DLPACK_GPU = (2, 13)  # plain and managed memory
_LAUNCH_CONFIG = struct.Struct("7IPPI4x")
# The one launch attribute: programmatic stream serialisation, which lets a kernel start early.
_EARLY_START = ctypes.create_string_buffer(struct.pack("QI60x", 6, 1))


class Device:
    """Work goes to CuPy's current stream, in order with the caller's own."""

    xp = cupy

    def __init__(self, index: int) -> None:
        try:
            count = runtime.getDeviceCount()
        except runtime.CUDARuntimeError as error:
            raise RuntimeError(
                f"CuPy finds no GPU that it can use ({error}). Check that nvidia-smi lists one, "
                'and that CUDA_VISIBLE_DEVICES allows it; or use device="cpu". If nvidia-smi '
                f"shows CUDA 12 and CuPy is built for 13, {_USE_CUDA_12}"
            ) from error
        if not 0 <= index < count:
            choices = ", ".join(f'"cuda:{each}"' for each in range(count))
            raise ValueError(f'There is no device "cuda:{index}". Choose from {choices}.')
        self.index = index
        self.limits, self._starts_early = _capabilities(index)
        self._stream = cupy.cuda.Stream.null
        self._launch = _driver().cuLaunchKernelEx

    @property
    def is_current(self) -> bool:
        return bool(runtime.getDevice() == self.index)

    @contextmanager
    def current(self) -> Iterator[None]:
        """The scope for every other method."""
        previous = runtime.getDevice()
        runtime.setDevice(self.index)  # even if it is current, as a new thread has no context yet
        try:
            stream = cupy.cuda.get_current_stream()
            if stream.ptr != self._stream.ptr:
                self._stream.synchronize()
            self._stream = stream
            yield
        except cupy.cuda.memory.OutOfMemoryError as error:
            raise MemoryError(f"GPU {self.index} is out of memory. {MEMORY_ADVICE}") from error
        finally:
            if previous != self.index:
                runtime.setDevice(previous)

    # Memory

    zeros = staticmethod(cupy.zeros)
    empty = staticmethod(cupy.ndarray)
    download = staticmethod(cupy.asnumpy)
    upload = staticmethod(cupy.asarray)

    def address(self, array: Array) -> int:
        return array.data.ptr  # type: ignore[no-any-return]

    def asarray(self, array: Array, dtype: np.dtype[Any]) -> Array:
        return cupy.asarray(array, dtype, "C")

    def write(self, buffer: Array, array: NDArray[Any]) -> None:
        buffer.set(array)

    def adopted(self, values: Any) -> Array | None:
        """Any library's array as CuPy's, if it is on a GPU."""
        if not isinstance(values, cupy.ndarray):
            where = getattr(values, "__dlpack_device__", None)
            if where is None or where()[0] not in _DLPACK_GPU:
                return None
            values = cupy.from_dlpack(_exportable(values))
        if values.data.device_id == self.index:
            return values
        with self.current():
            return cupy.asarray(values)

    def free_memory(self) -> int:
        pool = cupy.get_default_memory_pool()
        free = runtime.memGetInfo()[0] + pool.free_bytes()
        return int(min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free)

    # Work

    def compile(self, sources: Collection[str]) -> dict[str, Any]:
        """Each source's kernel. CuPy keeps them on disk for the next process."""
        with ThreadPoolExecutor() as pool:
            kernels = pool.map(lambda source: _compiled(source, self.index), sources)
            return dict(zip(sources, kernels, strict=True))

    def launch(
        self, kernel: Any, blocks: int, shared_bytes: int, parameter: bytes, early: bool
    ) -> None:
        attributes = ctypes.addressof(_EARLY_START), early and self._starts_early
        config = _LAUNCH_CONFIG.pack(
            blocks, 1, 1, THREADS, 1, 1, shared_bytes, self._stream.ptr, *attributes
        )
        if status := self._launch(config, kernel.ptr, ctypes.c_char_p(parameter), None):
            raise cupy.cuda.driver.CUDADriverError(status)

    def wait(self) -> None:
        self._stream.synchronize()

    def multiply(self, gemm: Gemm) -> None:
        self._blas.multiply(gemm, self._stream.ptr)

    def recorded(self, work: Callable[[], None]) -> Callable[[], None]:
        """A function that queues what `work` would, as one CUDA graph."""
        own, self._stream = self._stream, cupy.cuda.Stream(non_blocking=True)
        try:
            self._stream.begin_capture()
            try:
                work()
            finally:
                graph = self._stream.end_capture()
        finally:
            self._stream = own
        return graph.launch  # type: ignore[no-any-return]

    @cached_property
    def _blas(self) -> Any:
        from deepity.backends.cuda.blas import Blas

        return Blas(self.index)


def _exportable(values: Any) -> Any:
    if not is_torch_array(values):
        return values
    is_narrow = values.is_floating_point() and values.itemsize < 4  # CuPy lacks bfloat16
    return values.detach().float() if is_narrow else values.detach()


@cache
def _driver() -> ctypes.CDLL:
    """CuPy's own launches cannot take attributes."""
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    pointer, text = ctypes.c_void_p, ctypes.c_char_p
    driver.cuLaunchKernelEx.argtypes = text, pointer, ctypes.POINTER(text), pointer
    return driver


@cache
def _capabilities(index: int) -> tuple[Limits, bool]:
    """A GPU's limits, and whether its kernels can start early within a graph."""
    gpu = runtime.getDeviceProperties(index)
    # A new driver shows CUDA 13 even on a GPU that CUDA 13 cannot compile for.
    if (gpu["major"], gpu["minor"]) < (7, 5) and runtime.runtimeGetVersion() >= 13000:
        raise RuntimeError(
            f"GPU {index} has compute capability {gpu['major']}.{gpu['minor']}, but CuPy is built "
            f"for CUDA 13, which needs 7.5. Whatever nvidia-smi shows, {_USE_CUDA_12}"
        )
    limits = Limits(gpu["multiProcessorCount"], gpu["sharedMemPerBlockOptin"], gpu["major"] >= 8)
    return limits, gpu["major"] >= 9 and runtime.driverGetVersion() >= 12030


@cache
def _compiled(source: str, index: int) -> Any:
    runtime.setDevice(index)
    kernel = cupy.RawKernel(source, "entry", OPTIONS)
    kernel.max_dynamic_shared_size_bytes = _capabilities(index)[0].shared_bytes
    return kernel.kernel
