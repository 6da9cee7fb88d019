"""The programs that a feedback network runs, on the arguments that a call has `given`."""

from __future__ import annotations

from deepity.compiler.autodiff.gradients import gradient
from deepity.compiler.ir.program import Program
from deepity.compiler.trace.batch import argument, batch_mean, samples, zero_samples
from deepity.compiler.trace.loops import Scan
from deepity.compiler.trace.programs import program_of
from deepity.compiler.trace.tensor import Tensor, Tensors
from deepity.rules.arguments import Arguments, frames_key
from deepity.rules.delays import Slot
from deepity.rules.experiments import CHOSEN_UNITS, Score, summed_score
from deepity.rules.recurrent.model import FeedbackModel, Stride
from deepity.rules.recurrent.step import Slots, Step

Given = tuple[str, ...]


def training_step(model: FeedbackModel, given: Given, stride: Stride, ends: bool) -> Program:
    """With `ends`, it gives the slots after the last step too."""
    update = model.update(given, stride)
    return update.applied(_named(update.ended) if ends else {})


def window(model: FeedbackModel, given: Given) -> Program:
    """The gradients over some steps, and the slots after them."""
    update = model.update(given)
    return update.reported(_named(update.ended))


def mean_loss(model: FeedbackModel, given: Given) -> Program:
    _, step = model.traced(given)
    loop = step.arguments.loop
    so_far = loop.carry({"loss": zero_samples(())})["loss"]
    added = {"loss": so_far + step.loss()}
    final = loop.close({**step.following, **added})
    return program_of({"energy": batch_mean(final["loss"])})


def last_outputs(model: FeedbackModel, given: Given, stride: Stride) -> Program:
    final, _ = model.run(given, stride=stride)
    return _checked(model, given, {f"state/{x}": final[Slot(x)] for x in model.wiring.outputs})


def records(model: FeedbackModel, given: Given, watched: tuple[str, ...], ends: bool) -> Program:
    final, frames = model.run(given, watched)
    results = {f"record/{name}": x for name, x in frames.items()}
    return _checked(model, given, results | (_named(final) if ends else {}))


def input_gradients(model: FeedbackModel, given: Given, name: str, f: Score) -> Program:
    """Of the sum of f(name) after step "last", or of its units that are chosen."""
    carried, step = model.traced(given)
    arguments, x, shapes = step.arguments, step.value(name), model.wiring.shapes
    score = summed_score(x, f, CHOSEN_UNITS in given, arguments.loop.step >= argument("last"))
    unknowns = {}
    for node in model.wiring.inputs:
        unknowns[f"gradient/{node}"] = arguments.flat(f"clamp/{node}", shapes[node])
        if frames_key(f"clamp/{node}") in given and model.options.init == "forward":
            unknowns[f"opening/{node}"] = arguments.flat(f"opening/{node}", shapes[node])
    slopes = model.through_time(carried, step, score, unknowns)
    arguments.loop.close(step.following)
    return _checked(model, given, slopes)


def pulled_back(model: FeedbackModel, given: Given) -> Program:
    """The memory after one timestep; and each "slope/<slot>", the gradient in the memory before
    it of the one after, weighted by each "seed/<slot>"."""
    arguments, shapes = Arguments(given, Scan()), model.wiring.shapes
    stored = {slot: samples(slot.argument, shapes[slot.node]) for slot in model.slots}

    def weighted(memory: Slots) -> list[Tensor]:
        after = Step(model, arguments, stored | memory).following
        return [after[x] * samples(f"seed/{x.argument}", shapes[x.node]) for x in memory]

    slopes = gradient(weighted, {slot: stored[slot] for slot in model.memory})
    after = Step(model, arguments, stored).following
    results = {f"slope/{slot.argument}": x for slot, x in slopes.items()}
    return program_of(results | _named({slot: after[slot] for slot in slopes}))


def _named(slots: Slots) -> Tensors:
    return {slot.argument: x for slot, x in slots.items()}


def _checked(model: FeedbackModel, given: Given, results: Tensors) -> Program:
    return program_of(results | {"invalid": 1 - model.is_finite(given)})
