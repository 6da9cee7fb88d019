"""The programs that a feedback network runs, on the arguments that a call has `given`."""

from __future__ import annotations

from deepity.compiler.ir.program import Program
from deepity.compiler.trace.programs import program_of
from deepity.compiler.trace.tensor import Tensors
from deepity.rules.delays import Slot
from deepity.rules.recurrent.model import FeedbackModel, Stride

Given = tuple[str, ...]


def training_step(model: FeedbackModel, given: Given, stride: Stride) -> Program:
    return model.update(given, stride).applied()


def window(model: FeedbackModel, given: Given) -> Program:
    """The gradients over some steps, and the slots after them."""
    update = model.update(given)
    return update.reported({slot.argument: x for slot, x in update.ended.items()})


def last_outputs(model: FeedbackModel, given: Given, stride: Stride) -> Program:
    final, _ = model.run(given, stride=stride)
    return _checked(model, given, {f"state/{x}": final[Slot(x)] for x in model.wiring.outputs})


def last_slots(model: FeedbackModel, given: Given) -> Program:
    return _checked(model, given, {slot.argument: x for slot, x in model.run(given)[0].items()})


def records(model: FeedbackModel, given: Given, watched: tuple[str, ...]) -> Program:
    _, frames = model.run(given, watched)
    return _checked(model, given, {f"record/{name}": x for name, x in frames.items()})


def _checked(model: FeedbackModel, given: Given, results: Tensors) -> Program:
    return program_of(results | {"invalid": 1 - model.is_finite(given)})
