"""Compile routines once for each process, and bind them to their data.

Sizes and addresses are data, never code. A few dozen small routines therefore serve every
network, and a deep one compiles no more than a shallow one.
"""

from __future__ import annotations

import ctypes
import itertools
import os
import threading
from array import array
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from deepity.backends.cpu.emitter import Emitter, Int
from deepity.backends.cpu.target import Target

_serials = itertools.count()
_compiling = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire,
        after_in_parent=_compiling.release,
        after_in_child=_compiling._at_fork_reinit,  # type: ignore[attr-defined]
    )


class Record:
    """Fields laid out as words. It keeps alive the arrays and records that they point to."""

    def __init__(self, fields: Sequence[Any]) -> None:
        self._fields = fields
        self._words = array("q", _words(fields, []))
        self.address = self._words.buffer_info()[0]


class Closure(Record):
    """A routine's address, followed by its fields. It can run once its linker has linked."""

    def __init__(self, fields: Sequence[Any]) -> None:
        super().__init__((0, *fields))

    @property
    def function(self) -> int:
        return self._words[0]

    @function.setter
    def function(self, address: int) -> None:
        self._words[0] = address


class Jit:
    """The routines compiled so far for one processor and precision."""

    def __init__(self, target: Target, itemsize: int) -> None:
        self.target = target
        self.itemsize = itemsize
        self.addresses: dict[Hashable, int] = {}
        self._machine = target.machine()
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._machine)
        # Worker threads may still be in this code as Python shuts down, so it is never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._engine))

    def compile(self, source: str, names: Sequence[str]) -> list[int]:
        module = llvm.parse_assembly(source)
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(self._machine, llvm.PipelineTuningOptions()))
        self._engine.add_module(module)
        self._engine.finalize_object()
        self._engine.remove_module(module)
        return [self._engine.get_function_address(name) for name in names]


class Linker:
    """Makes closures, and then compiles all the new routines among them as one module."""

    def __init__(self, jit: Jit) -> None:
        self.jit = jit
        self._closures: dict[Any, list[Closure]] = {}

    def closure(self, routine: Callable[..., None], *fields: Any, **static: Hashable) -> Closure:
        """Bind `routine(emitter, *its arguments, *fields, **static)`.

        A field is an integer, an array or record (passed by address), or a tuple of fields.
        The routine's positional-only parameters, after the emitter, are given at each call.
        """
        closure = Closure(fields)
        self._closures.setdefault((routine, _outline(fields), *static.items()), []).append(closure)
        return closure

    def link(self) -> None:
        jit = self.jit
        with _compiling:
            new = [key for key in self._closures if key not in jit.addresses]
            if new:
                module = ir.Module()
                module.triple = jit.target.triple
                names = [f"{key[0].__name__}_{next(_serials)}" for key in new]
                for name, key in zip(names, new, strict=True):
                    self._emit(module, name, key)
                jit.addresses.update(zip(new, jit.compile(str(module), names), strict=True))
        for key, closures in self._closures.items():
            for closure in closures:
                closure.function = jit.addresses[key]

    def _emit(self, module: ir.Module, name: str, key: Any) -> None:
        routine, outline, *static = key
        arity = routine.__code__.co_posonlyargcount
        emitter = Emitter(module, name, arity, self.jit.target, self.jit.itemsize)
        closure, *arguments = emitter.arguments
        loads = (emitter.load_word(closure, index) for index in itertools.count(1))
        routine(emitter, *arguments, *_filled(outline, loads), **dict(static))
        emitter.builder.ret_void()


@cache
def jit_for(target: Target, itemsize: int) -> Jit:
    with _compiling:
        return Jit(target, itemsize)


def _words(fields: Sequence[Any], words: list[int]) -> list[int]:
    for field in fields:
        if type(field) is int:
            words.append(field)
        elif isinstance(field, tuple):
            _words(field, words)
        elif isinstance(field, np.ndarray):
            words.append(field.ctypes.data)
        else:
            words.append(field.address if isinstance(field, Record) else field)
    return words


def _outline(fields: tuple[Any, ...]) -> Any:
    """How the fields nest: each tuple's class, and what it holds."""
    return type(fields), *[_outline(x) if isinstance(x, tuple) else None for x in fields]


def _filled(outline: Any, words: Iterator[Int]) -> tuple[Any, ...]:
    kind, *fields = outline
    filled = [_filled(field, words) if field else next(words) for field in fields]
    return getattr(kind, "_make", tuple)(filled)
