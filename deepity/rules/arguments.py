"""The arrays that a call gives a program, for a feedback network and for interventions.

"clamp/x" is held for every step and "frames/x" has a value for each, of which "opening/x" is the
first. Any other argument that has a value for each step is "frames/<its name>".

    state/0/h       where a state starts
    push/h          added to each value that a state takes
    loop/0/y        1 where the first input takes y's last value in place of its own
    used/y, mask/y  1 for the samples that have a target, and for the elements of it
    weight          what each sample's loss is multiplied by
    keys            two random numbers for each sample, if there is to be noise
    training        no array, but a mark that the layers are to act as they do in training

Interventions name theirs in `Change`.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from deepity.compiler.ir.node import Kind
from deepity.compiler.trace.batch import argument
from deepity.compiler.trace.loops import Scan
from deepity.compiler.trace.tensor import Shape, Tensor

SAMPLE_WEIGHT, TRAINING = "weight", "training"


def frames_key(key: str) -> str:
    return f"frames/{key.removeprefix('clamp/')}"


def within_frame(key: str) -> str:
    """The name that one frame of a PCN's argument has."""
    name = key.removeprefix("frames/")
    return name if name == key or name.startswith("mask/") else f"clamp/{name}"


def is_carried(given: Collection[str]) -> bool:
    """Whether a call goes on from a state, so that its input has no need to arrive."""
    return any(key.startswith("state/") for key in given)


class Arguments:
    """The arrays that a call has `given`, as they are within one step of `loop`."""

    def __init__(self, given: Collection[str], loop: Scan) -> None:
        self.given, self.loop = given, loop

    def __contains__(self, key: str) -> bool:
        return key in self.given or frames_key(key) in self.given

    def whole(self, key: str, shape: Shape) -> Tensor:
        """Flat samples, or flat frames."""
        flat = (math.prod(shape),)
        if frames_key(key) in self.given:
            return argument(frames_key(key), flat, Kind.FRAMES)
        return argument(key, flat, Kind.BATCH)

    def flat(self, key: str, shape: Shape) -> Tensor:
        x = self.whole(key, shape)
        return self.loop.frame(x) if x.node.type.kind == Kind.FRAMES else x

    def samples(self, key: str, shape: Shape) -> Tensor:
        return self.flat(key, shape).reshape(None, *shape)

    def factor(self, key: str, rank: int = 0) -> Tensor | float:
        """One number for each sample, to broadcast against samples of this rank; 1 if not given."""
        return Tensor(self.flat(key, (1,)).node, (1,) * rank) if key in self else 1.0
