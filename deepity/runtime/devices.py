"""From a `device` argument to a back end."""

from __future__ import annotations

import re

import numpy as np

from deepity.backends.base import Backend
from deepity.backends.interpreter import ArrayBackend


def backend_for(device: str | Backend, fuse: bool) -> Backend:
    if isinstance(device, Backend):
        if not fuse and not isinstance(device, ArrayBackend):
            raise ValueError(f"fuse=False picks the interpreter, but device is {device!r}.")
        return device
    if device == "cpu":
        if not fuse:
            return ArrayBackend(np)
        from deepity.backends.cpu import CPUBackend

        return CPUBackend()
    if named := re.fullmatch(r"(?:cuda|gpu)(?::([0-9]+))?", str(device)):
        from deepity.backends.cuda import CUDABackend

        return CUDABackend(int(named[1] or 0), fuse)
    raise ValueError(
        f'device must be "cpu", "cuda", "cuda:N" or a back-end object, not {device!r}.'
    )
