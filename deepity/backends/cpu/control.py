"""Commands that run other commands, so that a whole program is one native call."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from deepity.backends.cpu.chunks import Context
from deepity.backends.cpu.emitter import I32, I64, VOID, Emitter, Int
from deepity.backends.cpu.layout import Band, View

_X86_FLUSH_AND_IGNORE_DENORMALS = 0x8040
_ARM_FLUSH_DENORMALS = 1 << 24


class Gate(NamedTuple):
    """When a command may be skipped. The first two are as in a `Kernel`."""

    first_step: Any = 0
    spare_steps: Any = 0
    on_weights_alone: Any = 0  # 1 for work such as a transpose, which lasts until they change


def sequence(e: Emitter, call: Int, /, commands: Int, count: Int, independent: Int) -> None:
    """`commands` holds each one's address and then its gate."""
    context, words = Context.load(e, call), 1 + len(Gate._fields)
    steps_after = (context.steps - 1 - context.steps_done).at_least(0)
    with e.loop(0, count) as turn:
        index = ((independent & context.backwards) > 0).select(count - 1 - turn, turn)
        command, *fields = (e.load_word(commands, index * words + word) for word in range(words))
        gate = Gate(*fields)
        with e.when(
            (context.steps_done >= gate.first_step)
            & (steps_after >= gate.spare_steps)
            & (context.weights_changed >= gate.on_weights_alone)
            & context.goes_on(e)
        ):
            e.invoke(command, call)


def switch(e: Emitter, call: Int, /, step: Int, before: Int, after: Int) -> None:
    e.invoke((Context.load(e, call).steps_done < step).select(before, after), call)


def repeat(e: Emitter, call: Int, /, command: Int, reverse: Int, running: View) -> None:
    """Run `command` at each step, until the samples at `running` (if any) are all zero."""
    context = Context.load(e, call)
    done, active = e.variable(e.word(0)), e.variable(e.word(1))
    with e.repeat_while(
        lambda: (done.value < context.steps) & (active.value > 0) & context.goes_on(e)
    ):
        step = (reverse > 0).select(context.steps - 1 - done.value, done.value)
        e.invoke(command, e.on_stack(context._replace(step=step, steps_done=done.value)))
        with e.when(running.address.differs(0)):
            active.value = e.word(0)
            with e.loop(context.first, context.first + context.count) as row:
                moving = e.load_scalar(running.now(context.when, sample=row)).differs(0)
                active.value = moving.select(e.word(1), active.value)
        done.value += 1


def sample_blocks(e: Emitter, call: Int, /, command: Int, most_samples: Int) -> None:
    """Take this part's samples through `command` in even blocks that stay in cache."""
    context = Context.load(e, call)
    start, stop = (context.count * (context.part + end) // context.parts for end in (0, 1))
    blocks = ((stop - start + most_samples - 1) // most_samples).at_least(1)
    rows = (stop - start + blocks - 1) // blocks
    with e.loop(start, stop, rows) as first:
        block = context._replace(first=first, count=(stop - first).at_most(rows), part=0, parts=1)
        e.invoke(command, e.on_stack(block._replace(block_thread=context.thread, block=first)))


def row_bands(e: Emitter, call: Int, /, command: Int, positions: Int, band: Band) -> None:
    """Take this part's bands of rows through `command`, one at a time."""
    context, each = Context.load(e, call), (positions + band.rows - 1) // band.rows
    with e.loop(*context.share_of(e, context.count * each)) as job:
        top = job % each * band.rows
        sample = context._replace(first=context.first + job // each, count=1, part=0, parts=1)
        e.invoke(
            command, e.on_stack(sample._replace(top=top, band=context.thread * band.pitch - top))
        )


@contextmanager
def denormals_flushed(e: Emitter) -> Iterator[None]:
    """Denormal numbers are a hundred times slower, and errors deep in a network become them."""
    builder = e.builder
    if e.target.is_x86:
        saved, flushing = e.stack_slot(I32), e.stack_slot(I32)
        e.intrinsic("x86.sse.stmxcsr", VOID, saved)
        mode = builder.or_(builder.load(saved, typ=I32), I32(_X86_FLUSH_AND_IGNORE_DENORMALS))
        builder.store(mode, flushing)
        e.intrinsic("x86.sse.ldmxcsr", VOID, flushing)
        yield
        e.intrinsic("x86.sse.ldmxcsr", VOID, saved)
    elif e.target.is_arm:
        saved = e.intrinsic("aarch64.get.fpcr", I64)
        e.intrinsic("aarch64.set.fpcr", VOID, builder.or_(saved, I64(_ARM_FLUSH_DENORMALS)))
        yield
        e.intrinsic("aarch64.set.fpcr", VOID, saved)
    else:
        yield
