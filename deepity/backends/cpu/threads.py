"""Native worker threads, handed work in a fraction of a microsecond and never needing the GIL.

A caller takes back any part that its worker has not begun. A worker that is asleep, starved of
a core or lost in a fork therefore costs time, but cannot block the caller.
"""

from __future__ import annotations

import ctypes
import os
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from deepity.backends.cpu.chunks import SCRATCH_BYTES, Context, load_shared
from deepity.backends.cpu.control import denormals_flushed
from deepity.backends.cpu.cores import usable_cores
from deepity.backends.cpu.costs import Cost
from deepity.backends.cpu.emitter import I32, I64, VOID, WORD, Emitter, Int, Word
from deepity.backends.cpu.jit import Closure, Jit, linking

MAX_THREADS = 64
PART_CYCLES = 6_000  # the least work that repays handing over
SPINS_BEFORE_SLEEP = 20_000  # a few hundred microseconds: longer than Python takes between calls
NAP_MICROSECONDS = 50
SHORT_CYCLES = 2_000_000  # as estimated, up to which a call may be quicker on one thread
TRIAL_CALLS, CALLS_BETWEEN_TRIALS = 7, 400

# A worker's mailbox: these words, then its context, and its scratch a page further on. The first
# mailbox has no worker, and its state tells whether a call is using the pool.
_STATE, _COMMAND, _ASLEEP, _ALARM, _CONTEXT = (index * WORD for index in range(5))
_SCRATCH = 4096
_MAILBOX_BYTES = _SCRATCH + SCRATCH_BYTES + 4096 - SCRATCH_BYTES % 4096
_IDLE, _POSTED, _RUNNING = range(3)


def default_threads() -> int:
    return min(usable_cores(), MAX_THREADS)


def _python_api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def _held_lock() -> int:
    lock: int = _python_api("PyThread_allocate_lock", ctypes.c_void_p)()
    _python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 1)
    return lock


class _Locks(NamedTuple):
    """CPython's own locks are portable and need no GIL. A timed wait on `never` is a nap."""

    wait: Any
    release: Any
    never: Any


def _address_of(name: str) -> int:
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


class Pool:
    """The process's workers. One call uses them at a time; others meanwhile run unaided."""

    def __init__(self) -> None:
        self.forget_workers()

    def forget_workers(self) -> None:
        self._hiring = threading.Lock()
        self.mailboxes, self.size = 0, 1  # which counts the caller
        self._workers: list[Closure] = []

    def hire(self, jit: Jit, threads: int) -> None:
        """Make sure of enough workers for `threads` threads."""
        with self._hiring:
            self._hire(jit, threads)

    def _hire(self, jit: Jit, threads: int) -> None:
        if not self.mailboxes:
            # Never freed, since workers outlive the interpreter.
            allocate = _python_api(
                "PyMem_RawCalloc", ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t
            )
            self.mailboxes = -(-allocate(MAX_THREADS + 1, _MAILBOX_BYTES) // 4096) * 4096
        start = _python_api(
            "PyThread_start_new_thread", ctypes.c_ulong, ctypes.c_void_p, ctypes.c_void_p
        )
        while self.size < threads:
            mailbox = self.mailboxes + self.size * _MAILBOX_BYTES
            ctypes.c_int64.from_address(mailbox + _ALARM).value = _held_lock()
            with linking(jit) as linker:
                worker = linker.closure(work, mailbox, LOCKS)
            self._workers.append(worker)
            self.size += 1  # first, since a mailbox may lack a worker but must not have two
            start(worker.function, worker.address)


LOCKS = _Locks(
    _address_of("PyThread_acquire_lock_timed"), _address_of("PyThread_release_lock"), _held_lock()
)
POOL = Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.forget_workers)


class Trials:
    """Runs a short call on all of the threads or on one, whichever has lately been the quicker.

    That depends on how far apart the cores are, and on whether the workers fall asleep between
    calls. It changes no bit of the results.
    """

    def __init__(self, run: Callable[[], None], context: Any) -> None:
        self._run, self._context = run, context
        self._all, self._untimed = context.threads, 0
        self._times: list[float] = []

    def __call__(self) -> None:
        if self._untimed:
            self._untimed -= 1
            self._run()
            return
        began = time.perf_counter()
        self._run()
        self._times.append(time.perf_counter() - began)
        if len(self._times) == TRIAL_CALLS:
            self._switch()
        elif len(self._times) >= 2 * TRIAL_CALLS:
            before, after = (sorted(self._times[at:][:TRIAL_CALLS]) for at in (0, TRIAL_CALLS))
            if before[TRIAL_CALLS // 2] < after[TRIAL_CALLS // 2]:
                self._switch()
            self._times, self._untimed = [], CALLS_BETWEEN_TRIALS

    def _switch(self) -> None:
        self._context.threads = 1 if self._context.threads > 1 else self._all


def enter(e: Emitter, call: Int, /, command: Int) -> None:
    """A call from Python. Taking the pool here means that no exception can leave it taken."""
    context, threads = Context.load(e, call), e.variable(e.word(1))
    with e.when(context.threads > 1):
        is_free = _claim(e, context.mailboxes, _STATE, _IDLE, _RUNNING)
        threads.value = is_free.select(context.threads, 1)
    with denormals_flushed(e):
        e.invoke(command, e.on_stack(context._replace(threads=threads.value)))
    with e.when(threads.value > 1):
        _publish(e, context.mailboxes, _STATE, _IDLE)


def work(e: Emitter, /, mailbox: Int, locks: _Locks) -> None:
    with denormals_flushed(e), e.repeat_while(lambda: e.word(0).equals(0)):
        spins = e.variable(e.word(0))
        with e.repeat_while(lambda: spins.value < SPINS_BEFORE_SLEEP):
            spins.value += 1
            _pause(e)
            # Claiming without looking first moves the cache line once instead of twice.
            with e.when(_claim(e, mailbox, _STATE, _POSTED, _RUNNING)):
                e.invoke(load_shared(e, mailbox, _COMMAND), mailbox + _CONTEXT)
                _publish(e, mailbox, _STATE, _IDLE)
                spins.value = e.word(0)
        _publish(e, mailbox, _ASLEEP, 1)
        e.call(locks.wait, load_shared(e, mailbox, _ALARM), -1, 0)


def fork(e: Emitter, call: Int, /, command: Int, cost: Cost, locks: _Locks) -> None:
    """Run `command` in as many parts as its cost repays, and wait for them all."""
    context = Context.load(e, call)
    cycles = cost.cycles(context.count, context.steps)
    parts = (cycles // PART_CYCLES).at_most(context.threads).at_least(1)
    with e.loop(1, parts) as part:
        mailbox = context.mailboxes + part * _MAILBOX_BYTES
        theirs = context._replace(part=part, parts=parts, thread=part, scratch=mailbox + _SCRATCH)
        for index, word in enumerate(theirs):
            # Rewriting a word that has not changed would take its cache line from the worker.
            with e.when(e.load_word(mailbox + _CONTEXT, index).differs(word)):
                e.store(word, mailbox, _CONTEXT + index * WORD)
        e.store(command, mailbox, _COMMAND)
        _publish(e, mailbox, _STATE, _POSTED)
        with (
            e.when(load_shared(e, mailbox, _ASLEEP) > 0),
            e.when(_claim(e, mailbox, _ASLEEP, 1, 0)),
        ):
            e.call(locks.release, load_shared(e, mailbox, _ALARM))
    e.invoke(command, e.on_stack(context._replace(part=0, parts=parts)))
    with e.loop(1, parts) as part:
        mailbox = context.mailboxes + part * _MAILBOX_BYTES
        with (
            e.when(load_shared(e, mailbox, _STATE).equals(_POSTED)),
            e.when(_claim(e, mailbox, _STATE, _POSTED, _IDLE)),
        ):
            e.invoke(command, mailbox + _CONTEXT)
    with e.loop(1, parts) as part:
        mailbox = context.mailboxes + part * _MAILBOX_BYTES
        spins = e.variable(e.word(0))
        with e.repeat_while(lambda: load_shared(e, mailbox, _STATE).differs(_IDLE)):
            spins.value += 1
            _pause(e)
            with e.when(spins.value > SPINS_BEFORE_SLEEP):
                e.call(locks.wait, locks.never, NAP_MICROSECONDS, 0)


def _publish(e: Emitter, mailbox: Int, field: int, value: Word) -> None:
    pointer = e.builder.inttoptr((mailbox + field).ir, I64.as_pointer())
    e.builder.store_atomic(e.word(value).ir, pointer, "release", WORD)


def _claim(e: Emitter, mailbox: Int, field: int, expected: int, new: int) -> Int:
    """Change a field if it holds `expected`, and tell whether it did."""
    pointer = e.builder.inttoptr((mailbox + field).ir, I64.as_pointer())
    outcome = e.builder.cmpxchg(pointer, I64(expected), I64(new), "acq_rel", "acquire")
    return Int(e.builder, e.builder.extract_value(outcome, 1))


def _pause(e: Emitter) -> None:
    if e.target.is_x86:
        e.intrinsic("x86.sse2.pause", VOID)
    elif e.target.is_arm:
        e.intrinsic("aarch64.isb", VOID, I32(15))
