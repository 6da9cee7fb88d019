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
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from deepity.backends.cpu.emitter import WORD, Emitter, Int
from deepity.backends.cpu.target import Target

_FIRST_STAND_IN, _STAND_IN_SPAN = 2**60, 2**44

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
        self.words = array("q")
        self.targets: dict[int, Any] = {}  # by the number of the word that points to each
        self._extend(fields)
        self.address = self.words.buffer_info()[0]

    def _extend(self, fields: Sequence[Any]) -> None:
        for field in fields:
            if isinstance(field, tuple):
                self._extend(field)
            elif isinstance(field, (Record, np.ndarray)):
                self.targets[len(self.words)] = field
                self.words.append(field.address if isinstance(field, Record) else field.ctypes.data)
            else:
                self.words.append(field)


class Closure(Record):
    """A routine's address, followed by its fields. It can run once its linker has linked."""

    def __init__(self, fields: Sequence[Any]) -> None:
        super().__init__((0, *fields))

    @property
    def function(self) -> int:
        return self.words[0]

    @function.setter
    def function(self, address: int) -> None:
        self.words[0] = address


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
        self._thread = threading.Thread()
        self._begun: tuple[Any, dict[Hashable, str]] | None = None

    def compile(self, source: str, routines: dict[Hashable, str]) -> None:
        """Begin on these, each under its name in the source. Until `finish`, LLVM generates their
        code on a thread of its own, and Python can get on with the next."""
        module = llvm.parse_assembly(source)
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(self._machine, llvm.PipelineTuningOptions()))
        self._engine.add_module(module)
        self._begun = module, routines
        self._thread = threading.Thread(target=self._engine.finalize_object)
        with suppress(RuntimeError):  # as when Python is shutting down; `finish` then does it
            self._thread.start()

    @property
    def is_busy(self) -> bool:
        return self._thread.is_alive()

    def finish(self) -> None:
        if self.is_busy:
            self._thread.join()
        if begun := self._begun:
            (module, routines), self._begun = begun, None
            self._engine.finalize_object()
            self._engine.remove_module(module)
            find = self._engine.get_function_address
            self.addresses.update({key: find(name) for key, name in routines.items()})


class Linker:
    """Makes closures, and compiles the new routines among them as they come. See `linking`."""

    def __init__(self, jit: Jit) -> None:
        self.jit = jit
        self._closures: dict[Any, list[Closure]] = {}
        self._copies: list[_Copies] = []
        self._module, self._emitted = ir.Module(), dict[Hashable, str]()

    def closure(self, routine: Callable[..., None], *fields: Any, **static: Hashable) -> Closure:
        """Bind `routine(emitter, *its arguments, *fields, **static)`.

        A field is an integer, an array or record (passed by address), or a tuple of fields.
        The routine's positional-only parameters, after the emitter, are given at each call.
        """
        closure, key = Closure(fields), (routine, _outline(fields), *static.items())
        if key not in self._closures and key not in self.jit.addresses:
            self._emit(key)
        self._closures.setdefault(key, []).append(closure)
        if not self.jit.is_busy:
            self._hand_over()
        return closure

    def copies(self, closure: Closure, addresses: Sequence[Sequence[int]]) -> list[int]:
        """Where to find a copy for each list of addresses, which take the places of the stand-ins.

        They last as long as this linker does.
        """
        self._copies.append(_Copies(closure, addresses))
        return self._copies[-1].starts.tolist()

    def link(self) -> None:
        self._hand_over()
        self.jit.finish()
        for key, closures in self._closures.items():
            for closure in closures:
                closure.function = self.jit.addresses[key]
        for copies in self._copies:
            copies.fill()

    def _hand_over(self) -> None:
        if self._emitted:
            self._module.triple = self.jit.target.triple
            source = str(self._module)
            self.jit.finish()
            self.jit.compile(source, self._emitted)
            self._module, self._emitted = ir.Module(), {}

    def _emit(self, key: Any) -> None:
        routine, outline, *static = key
        name = self._emitted[key] = f"{routine.__name__}_{next(_serials)}"
        arity = routine.__code__.co_posonlyargcount
        emitter = Emitter(self._module, name, arity, self.jit.target, self.jit.itemsize)
        closure, *arguments = emitter.arguments
        loads = (emitter.load_word(closure, index) for index in itertools.count(1))
        routine(emitter, *arguments, *_filled(outline, loads), **dict(static))
        emitter.builder.ret_void()
        str(emitter.builder.function)  # llvmlite keeps the text, so LLVM need not wait for it


@contextmanager
def linking(jit: Jit) -> Iterator[Linker]:
    """Its closures can run once this has ended."""
    with _compiling:
        try:
            yield (linker := Linker(jit))
            linker.link()
        finally:
            jit.finish()


@cache
def jit_for(target: Target, itemsize: int) -> Jit:
    with _compiling:
        return Jit(target, itemsize)


def stand_in(slot: int) -> int:
    """An impossible address, to be replaced in each of a closure's copies."""
    return _FIRST_STAND_IN + slot * _STAND_IN_SPAN


class _Copies:
    """A row for each copy, which holds the closure and every record under it."""

    def __init__(self, closure: Closure, addresses: Sequence[Sequence[int]]) -> None:
        self.records: list[Record] = [closure]
        self.pointers: dict[int, int] = {}  # each word of a row that points within it, and where
        start, length = 0, len(closure.words)
        for record in self.records:
            for index, target in record.targets.items():
                if isinstance(target, Record):
                    self.pointers[start + index] = length * WORD
                    self.records.append(target)
                    length += len(target.words)
            start += len(record.words)
        self.addresses = np.array(addresses, np.int64)
        self.rows = np.empty((len(addresses), length), np.int64)
        self.starts = (
            self.rows.ctypes.data + np.arange(len(addresses), dtype=np.int64) * length * WORD
        )

    def fill(self) -> None:
        """Call it once the closures have their routines' addresses."""
        words = self.rows[:] = np.concatenate([record.words for record in self.records])
        slots, offsets = np.divmod(words - _FIRST_STAND_IN, _STAND_IN_SPAN)
        varies = (slots >= 0) & (slots < self.addresses.shape[1])
        self.rows[:, varies] = self.addresses[:, slots[varies]] + offsets[varies]
        for index, offset in self.pointers.items():
            self.rows[:, index] = self.starts + offset


def _outline(fields: tuple[Any, ...]) -> Any:
    """How the fields nest: each tuple's class, and what it holds."""
    return type(fields), *[_outline(x) if isinstance(x, tuple) else None for x in fields]


def _filled(outline: Any, words: Iterator[Int]) -> tuple[Any, ...]:
    kind, *fields = outline
    filled = [_filled(field, words) if field else next(words) for field in fields]
    return getattr(kind, "_make", tuple)(filled)
