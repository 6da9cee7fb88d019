"""Cases drawn from a seed, which nothing was tuned to. Every rule and every call comes up."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

import deepity as dp
from benchmarks.cases import Case, Conv
from benchmarks.layered_cases import Layered
from deepity.graphs.sequences import stream_shapes

MOST_FLOPS = 2e10  # keeps a case's peers to under a second a call

# What each case varies from a plain training step.
KINDS = [
    {},
    {"schedule": "chain"},
    {"depth": (17, 128)},
    {"batch": (1, 3)},
    {"batch": (2048, 4096)},
    *({"rule": rule} for rule in ("cross_entropy", "momentum", "random", "direct", "precision")),
    *({"rule": rule} for rule in ("ipc", "epc", "nudge", "noise", "backprop", "mupc", "alm")),
    {"cyclic": True, "call": "settle"},
    {"cyclic": True},
    {"images": True},
    {"images": True, "call": "predict"},
    {"rule": "through_time", "cyclic": True},
    {"rule": "through_time", "cyclic": True, "call": "run"},
    *({"call": call} for call in ("fit", "predict", "settle")),
]
# The same for the layered cases. The default model is a multilayer perceptron.
LAYERED_KINDS = [
    *({"rule": rule} for rule in ("fixed_prediction", "z_il", "forward_update", "ep")),
    *({"solver": solver} for solver in ("nesterov", "adam")),
    {"intervened": True},
    {"call": "input_gradients"},
    {"inference_rate": None, "has_raw_data": True},  # every default
    {"norms": ("layer", "rms")},
    *({"model": model} for model in ("transformer", "vit", "resnet", "separable")),
    {"model": "pooled", "norms": ("group", None)},
    {"model": "conv_pairs", "call": "predict", "sides": (128, 224), "batch": (1, 1)},
    {"model": "resnet", "call": "predict", "sides": (32, 224)},
    {"model": "pooled", "call": "input_gradients", "batch": (1, 4)},
    {"model": "recurrent", "rule": "through_time", "cells": ("LSTM", "GRU")},
    {"model": "recurrent", "rule": "through_time", "cells": ("ConvLSTM",), "sides": (8, 32)},
]


def random_cases(seed):
    rng = np.random.default_rng(seed)
    cases = []
    for kind in KINDS:
        while (case := _drawn(rng, **kind)).flops() > MOST_FLOPS:
            pass
        cases.append(replace(case, name=_described(case)))
    for kind in LAYERED_KINDS:
        while _rough_flops(case := _drawn_layered(rng, **kind)) > MOST_FLOPS:
            pass
        cases.append(replace(case, name=_described_layered(case)))
    return cases


def _between(rng, low, high):
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def _drawn(rng, depth=(1, 8), batch=(1, 4096), images=False, rule="pc", **settings):
    between, is_residual = partial(_between, rng), rule in ("mupc", "alm")
    hidden = max(between(*depth), 2 if settings.get("cyclic") or is_residual else 1)
    widths = [between(3, 1000), *(between(8, 700) for _ in range(hidden)), between(2, 100)]
    if is_residual:
        widths[1:-1] = [widths[1]] * hidden
    convs = ()
    if images:
        strides = rng.choice([1, 2], between(1, 3)).tolist()
        convs = tuple(Conv(between(6, 96), int(rng.choice([3, 5])), stride) for stride in strides)
        widths = [
            (int(rng.choice([1, 3])), between(12, 48), between(12, 48)),
            *widths[-between(1, 2) :],
        ]
    layers = len(widths) - 1 + len(convs)
    schedules = ["tree"] if rule in ("ipc", "alm") else ["tree", "chain"]
    settings.setdefault("schedule", str(rng.choice(schedules)))
    activation = "tanh" if rule == "through_time" else str(rng.choice(["tanh", "sigmoid", "relu"]))
    steps = between(1, 3) if rule == "direct" else between(layers + 1, max(40, layers + 10))
    rate = 0.002 if rule == "epc" else 0.02
    return Case(
        "",
        tuple(widths),
        activation,
        between(*batch),
        steps,
        None,
        convs,
        rule=rule,
        inference_rate=rate,
        **settings,
    )


def _described(case):
    sizes = ["x".join(map(str, shape)) for shape in case.shapes]
    network = (
        "-".join(sizes) if len(sizes) < 7 else f"{sizes[0]}, {len(sizes) - 2} hidden, {sizes[-1]}"
    )
    words = [case.call, case.rule.replace("_", " "), case.schedule, *["cyclic"] * case.cyclic]
    return f"{', '.join(words)}; {network} {case.activation}; B {case.batch}, T {case.steps}"


def _drawn_layered(
    rng, model="mlp", sides=(16, 224), batch=(1, 512), norms=(None,), cells=(), **settings
):
    between = partial(_between, rng)

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    def several(low, high, least, most, unit=1):
        return tuple(unit * between(least, most) for _ in range(between(low, high)))

    shape = one_of(1, 3), between(*sides), between(*sides)
    activation, kernel, heads = one_of("tanh", "relu", "gelu", "silu"), one_of(3, 5), between(1, 8)
    attention = {"width": heads * between(8, 64), "heads": heads, "blocks": between(1, 3)}
    match model:
        case "mlp":
            shape = (between(3, 1000),)
            sizes = {
                "widths": several(1, 6, 8, 700),
                "activation": activation,
                "norm": one_of(*norms),
            }
        case "transformer":
            shape, sizes = (between(8, 256),), attention
        case "vit":
            patch, side = one_of(4, 8, 16), between(2, 14)
            shape, sizes = (3, patch * side, patch * side), {"patch": patch, **attention}
        case "resnet":  # with fewer channels, PyTorch 2.13 crashes in a shortcut's gradient
            sizes = {"widths": several(1, 3, 1, 8, unit=16)}
        case "separable":
            sizes = {"widths": several(2, 4, 8, 128), "kernel": kernel, "activation": activation}
        case "pooled":
            sizes = {
                "widths": several(1, 3, 4, 64, unit=2),
                "kernel": kernel,
                "activation": activation,
            }
            sizes |= {"pool": one_of("max", "mean"), "norm": one_of(*norms)}
        case "conv_pairs":
            sizes = {"widths": several(1, 3, 8, 256)}
        case "recurrent":
            has_images = (cell := one_of(*cells)) == "ConvLSTM"
            shape = shape if has_images else (between(1, 256),)
            sizes = {"cell": cell, "width": between(8, 64 if has_images else 512)}

    settings.setdefault(
        "inference_rate", 0.5 if settings.get("rule") == "fixed_prediction" else 0.02
    )
    case = Layered(
        "", model, {"classes": between(2, 100), **sizes}, shape, between(*batch), 0, **settings
    )
    states = sum(isinstance(x, dp.Splitter) for x in case.layers())
    if case.call != "train_step":
        return case
    if case.has_raw_data:
        return replace(case, steps=max(10, 4 * states))
    if case.rule == "z_il":  # which takes no rate
        return replace(case, steps=states, inference_rate=None)
    if sizes.get("norm") or model in ("resnet", "transformer", "vit"):
        case = replace(case, inference_rate=None)  # a norm's curvature has no bound
    # JAX unrolls the steps of a network of images, and compiles each.
    most = 12 if case.has_images else 100 if model == "recurrent" else 40
    return replace(case, steps=between(states + 2, most))


def _rough_flops(case):
    passes = 3 * case.steps if case.rule == "through_time" else 2 * case.steps + 3
    return case.batch * passes * _forward_flops(case.layers(), case.shape)


def _forward_flops(layers, shape):
    """Of one sample. An elementwise operation is counted as 50, since it waits on memory."""
    total, shapes = 0, stream_shapes(layers, shape)
    for layer, before, after in zip(layers, shapes, shapes[1:], strict=False):
        if isinstance(layer, dp.Sequential):
            total += _forward_flops(layer.layers, before)
        elif isinstance(layer, dp.Layer):
            positions = math.prod(after) // after[0 if len(after) == 3 else -1]
            weights = sum(math.prod(x.shape) for x in layer.parameters(before).values())
            total += 2 * weights * positions + 50 * math.prod(after)
            if isinstance(layer, dp.Attention):
                total += positions**2 * (4 * after[-1] + 50 * layer.heads)
    return total


def _described_layered(case):
    words = [case.call, case.rule.replace("_", " ")]
    words += [case.solver] * (case.solver != "gradient") + ["interventions"] * case.intervened
    words += ["every default"] * case.has_raw_data
    sizes = [
        f"{name} {'-'.join(map(str, x)) if isinstance(x, tuple) else x}"
        for name, x in case.sizes.items()
        if x is not None
    ]
    network = (
        f"{case.model.replace('_', ' ')} on {'x'.join(map(str, case.shape))}, {', '.join(sizes)}"
    )
    return f"{', '.join(words)}; {network}; B {case.batch}" + f", T {case.steps}" * bool(case.steps)
