"""The CUDA back end with the host in place of a GPU: g++ builds the very same kernels."""

import ctypes
import math
import subprocess
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from deepity.backends.base import Backend
from deepity.backends.cuda.routines import Limits
from deepity.backends.cuda.source import template
from deepity.backends.cuda.workspace import CUDAWorkspace

H100 = Limits(processors=132, shared_bytes=227 * 1024, tensor_cores=True)
MARGIN = 256  # bytes round each array, all ones, so that a stray read finds NaN
COMPILE = ("g++", "-std=c++17", "-shared", "-fPIC", "-w", "-U_FORTIFY_SOURCE", "-ffp-contract=off")
LAUNCHER = """
namespace kernel{index} {{
{source}
template <class T> void call(void (*entry)(T), const void* given) {{
  T copy;
  memcpy(&copy, given, sizeof copy);
  entry(copy);
}}
extern "C" bool launch{index}(unsigned blocks, unsigned shared, const void* given) {{
  return launch([](const void* given) {{ call(entry, given); }}, blocks, shared, given);
}}
}}
"""

_built = {}


def build(sources):
    text = Path(__file__).with_suffix(".h").read_text() + "".join(
        LAUNCHER.format(index=index, source=source.replace(template("hardware"), ""))
        for index, source in enumerate(sources)
    )
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/kernels.so"
        subprocess.run([*COMPILE, "-x", "c++", "-", "-o", path], input=text, text=True, check=True)
        library = ctypes.CDLL(path)
    for index, source in enumerate(sources):
        _built[source] = library[f"launch{index}"]
        _built[source].restype = ctypes.c_bool


class EmulatedDevice:
    """It keeps the sources that it is given, and counts what it is asked to do."""

    xp = np
    current = staticmethod(nullcontext)
    download = staticmethod(np.array)
    is_current = True

    def __init__(self, limits=H100, memory=2**32):
        self.limits, self.memory = limits, memory
        self.sources = set()
        self.launches = self.graphs = self.waits = 0

    def empty(self, shape, dtype):
        size = math.prod(shape) * dtype.itemsize
        padded = np.full(size + 2 * MARGIN, 0xFF, np.uint8)
        return padded[MARGIN : MARGIN + size].view(dtype).reshape(shape)

    def zeros(self, shape, dtype):
        return self.asarray(np.zeros(shape, dtype), dtype)

    def upload(self, array):
        return self.asarray(array, array.dtype)

    def asarray(self, array, dtype):
        copy = self.empty(np.shape(array), dtype)
        copy[...] = array
        return copy

    def write(self, buffer, array):
        buffer[...] = array

    def address(self, array):
        return array.ctypes.data

    def adopted(self, values):
        return None

    def free_memory(self):
        return self.memory

    def compile(self, sources):
        self.sources |= sources
        if new := sorted(sources - _built.keys()):
            build(new)
        return {source: _built[source] for source in sources}

    def launch(self, kernel, blocks, shared_bytes, parameter, early):
        self.launches += 1
        assert blocks > 0
        assert shared_bytes <= self.limits.shared_bytes
        assert kernel(blocks, shared_bytes, parameter), "It overran its shared memory."

    def wait(self):
        self.waits += 1

    def multiply(self, gemm):
        x, y, result, rows, columns, depth, dtype, _ = gemm

        def matrix(operand, rows, columns):
            if operand.transposed:
                return matrix(operand._replace(transposed=False), columns, rows).T
            memory = (ctypes.c_char * (rows * operand.pitch * dtype.itemsize)).from_address
            return np.ndarray((rows, operand.pitch), dtype, memory(operand.address))[:, :columns]

        matrix(result, rows, columns)[...] = matrix(x, rows, depth) @ matrix(y, depth, columns)

    def recorded(self, work):
        self.graphs += 1
        return work


@dataclass(frozen=True)
class EmulatedGPU(Backend):
    device: EmulatedDevice

    def workspace(self, dtype):
        return CUDAWorkspace(self.device, dtype)
