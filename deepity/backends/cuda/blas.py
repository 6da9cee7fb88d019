"""cuBLAS through ctypes, since CuPy refuses to call it while a graph is being recorded."""

from __future__ import annotations

import ctypes
import threading
from ctypes import c_int, c_size_t, c_void_p
from functools import cache
from typing import Any

import cupy
import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib

from deepity.backends.cuda.executable import Gemm

SCRATCH_BYTES = 32 * 2**20

_FLOAT32, _FLOAT64 = 0, 1
_COMPUTE_FLOAT32, _COMPUTE_FLOAT64, _COMPUTE_TF32 = 68, 70, 77
_DEFAULT_ALGORITHM = -1
_IN_USE = threading.Lock()
_MATRIX = c_void_p, c_int, c_int  # address, type, pitch
_SIGNATURES: dict[str, Any] = {
    "cublasCreate_v2": (c_void_p,),
    "cublasSetStream_v2": (c_void_p, c_void_p),
    "cublasSetWorkspace_v2": (c_void_p, c_void_p, c_size_t),
    "cublasGemmEx": (
        c_void_p,
        *[c_int] * 5,
        c_void_p,
        *_MATRIX * 2,
        c_void_p,
        *_MATRIX,
        c_int,
        c_int,
    ),
}


class Blas:
    def __init__(self, index: int) -> None:
        self.handle = _handle(index)
        self.scratch = cupy.empty(SCRATCH_BYTES, np.uint8)

    def multiply(self, gemm: Gemm, stream: int) -> None:
        x, y, result, rows, columns, depth, dtype, low_precision = gemm
        type, compute = _FLOAT64, _COMPUTE_FLOAT64
        if dtype == np.float32:
            type, compute = _FLOAT32, _COMPUTE_TF32 if low_precision else _COMPUTE_FLOAT32
        one, zero = (np.array(number, dtype).tobytes() for number in (1, 0))
        first, second, third = ((matrix.address, type, matrix.pitch) for matrix in (y, x, result))
        # cuBLAS stores by columns, so it is asked for the transpose of the product.
        sizes = y.transposed, x.transposed, columns, rows, depth
        matrices = one, *first, *second, zero, *third
        with _IN_USE:
            _call("cublasSetStream_v2", self.handle, stream)
            _call("cublasSetWorkspace_v2", self.handle, self.scratch.data.ptr, SCRATCH_BYTES)
            _call("cublasGemmEx", self.handle, *sizes, *matrices, compute, _DEFAULT_ALGORITHM)


@cache
def _handle(index: int) -> c_void_p:
    """One for each GPU. Destroying it would wait for the GPU, and spoil a graph being recorded."""
    handle = c_void_p()
    _call("cublasCreate_v2", ctypes.byref(handle))
    return handle


def _call(name: str, *arguments: Any) -> None:
    if status := _function(name)(*arguments):
        raise RuntimeError(
            f"{name} failed with cuBLAS status {status}. The GPU may be out of memory."
        )


@cache
def _function(name: str) -> Any:
    function = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)[name]
    function.argtypes = _SIGNATURES[name]
    return function
