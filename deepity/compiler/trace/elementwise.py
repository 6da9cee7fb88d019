"""The ops that act on each element. A new one needs a line here, and one in each back end.

Each is named as in the array API, and can be called on traced arrays. A gradient takes the
result's gradient `g`, the result `y` and the arguments, and gives each argument's gradient.

A `change` takes the result and the arguments as `Moved` values, and gives the result's change in
a form that loses no digits however small that is. Without one, it is the plain difference.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from deepity.compiler.ir.node import Op, Type

if TYPE_CHECKING:
    from deepity.compiler.trace.tensor import Operand, Tensor

SLOW, TRANSCENDENTAL = 8, 10  # times the cost of an addition
HIDDEN = -1e30  # a score that gets no attention. It is finite, so that its changes are too.


class Moved(NamedTuple):
    """A value, what it was, and the difference. A result's `by` is the plain one."""

    now: Any
    was: Any
    by: Any


@lru_cache(1024)
def joint_type(_: object, type: Type, *others: Type) -> Type:
    """An axis of length one, or a shared value, is repeated."""
    for other in others:
        type = Type(*map(max, type, other))  # type: ignore[arg-type]
    return type


@dataclass(frozen=True, eq=False, repr=False)
class Elementwise(Op):
    result_type: Callable[..., Type] = joint_type
    operands: int = 1
    fold: Callable[..., float] | None = None  # its value for constants, where that is exact
    resumed: Callable[[Tensor, Moved], Tensor] | None = None  # its value, from what that was
    keeps_zero: bool = False
    pole_in: int | None = None  # the argument for which its gradient can be infinite
    is_public: bool = True  # whether `deepity.ops` has it

    is_elementwise = True

    def __call__(self, *given: Operand) -> Tensor:
        # Tensors are made of these ops, whose gradients are in turn written with tensors.
        from deepity.compiler.trace.tensor import apply

        if len(given) != self.operands:  # an array library would write its result into one more
            raise TypeError(f"{self.name} takes {self.operands} argument(s), not {len(given)}.")
        return apply(self, *given)

    @cached_property
    def __name__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name


def _operator(name: str, gradient: Any = None, operands: int = 2, **facts: Any) -> Elementwise:
    """One that users reach through an operator, or not at all."""
    return Elementwise(name, gradient, operands=operands, is_public=False, **facts)


def _function(name: str, slope: Any, change: Any = None, **facts: Any) -> Elementwise:
    """`slope(y, x)` is the derivative."""
    return Elementwise(
        name, lambda g, y, x: (g * slope(y, x),), change=change, cost=TRANSCENDENTAL, **facts
    )


def _shared_at_ties(g: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    share = where(first, 1, where(second, 0, 0.5))
    return g * share, g * (1 - share)


def _to_one(g: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
    return where(first, g, 0), where(first, 0, g)


def _chosen(y: Moved, first: Tensor, was_first: Tensor, a: Any, b: Any) -> Tensor:
    """The change in a choice between two values, which changed by `a` and `b`."""
    kept = where(was_first, a, b)
    return kept if first.node is was_first.node else where(first == was_first, kept, y.by)


def _larger_change(y: Moved, a: Moved, b: Moved) -> Tensor:
    return _chosen(y, a.now > b.now, a.was > b.was, a.by, b.by)


def _smaller_change(y: Moved, a: Moved, b: Moved) -> Tensor:
    return _chosen(y, a.now < b.now, a.was < b.was, a.by, b.by)


def _log_change(y: Moved, x: Moved) -> Tensor:
    # log(r) / (r - 1) is smooth, so the rounding of r does it no harm.
    ratio = x.now / x.was
    return where(ratio == 1, 1, log(ratio) / (ratio - 1)) * (x.by / x.was)  # type: ignore[no-any-return]


def _sinusoid_change(slope: Elementwise, x: Moved) -> Tensor:
    return 2 * sin(0.5 * x.by) * slope(x.was + 0.5 * x.by)


def _erf_change(y: Moved, x: Moved) -> Tensor:
    """Taylor's series about the midpoint, which up to this step is exact in float64."""
    m2, d2 = square(x.was + 0.5 * x.by), square(x.by)
    series = 1 + d2 * ((2 * m2 - 1) * (1 / 12) + d2 * ((m2 - 3) * m2 + 0.75) * (1 / 120))
    return where(d2 < 2**-10, x.by * (2 / math.sqrt(math.pi)) * exp(-m2) * series, y.by)


broadcast = _operator(
    "broadcast", lambda g, y, x: (g,), 1, result_type=lambda type, _: type, change=lambda y, x: x.by
)
stop_gradient = Elementwise("stop_gradient", change=lambda y, x: x.by, keeps_zero=True)
where = Elementwise(
    "where",
    lambda g, y, c, a, b: (None, *_to_one(g, c)),
    change=lambda y, c, a, b: _chosen(y, c.now, c.was, a.by, b.by),
    operands=3,
)

# Its second argument's value, with the gradient going to its third. The first is 1.
surrogate = _operator(
    "surrogate",
    lambda g, y, one, value, x: (None, None, g),
    3,
    change=lambda y, one, value, x: value.by,
    variant_of=where,
)

negative = _operator(
    "negative", lambda g, y, x: (-g,), 1, fold=operator.neg, change=lambda y, x: -x.by
)
add = _operator(
    "add", lambda g, y, a, b: (g, g), fold=operator.add, change=lambda y, a, b: a.by + b.by
)
subtract = _operator(
    "subtract", lambda g, y, a, b: (g, -g), fold=operator.sub, change=lambda y, a, b: a.by - b.by
)
multiply = _operator(
    "multiply", lambda g, y, a, b: (g * b, g * a), fold=operator.mul, linear_in=(0, 1)
)
divide = _operator(
    "divide",
    lambda g, y, a, b: (g / b, -(g / b) * y),
    change=lambda y, a, b: (a.by - y.was * b.by) / b.now,
    linear_in=(0,),
    cost=SLOW,
    pole_in=1,
)

abs = Elementwise(
    "abs",
    lambda g, y, x: (g * ((x > 0) - (x < 0)),),
    change=lambda y, x: _chosen(y, x.now > 0, x.was > 0, x.by, -x.by),
    keeps_zero=True,
)
square = Elementwise(
    "square",
    lambda g, y, x: (g * 2 * x,),
    change=lambda y, x: x.by * (x.now + x.was),
    fold=lambda x: x * x,
)
sqrt = Elementwise(
    "sqrt",
    lambda g, y, x: (g * 0.5 / y,),
    change=lambda y, x: where(x.by, x.by / (y.now + y.was), 0),
    cost=SLOW,
    pole_in=0,
)
log = Elementwise(
    "log", lambda g, y, x: (g / x,), change=_log_change, cost=TRANSCENDENTAL, pole_in=0
)
exp: Elementwise = _function(
    "exp", lambda y, x: y, lambda y, x: small_tanh(0.5 * x.by) * (y.now + y.was), pole_in=0
)
sin: Elementwise = _function(
    "sin",
    lambda y, x: cos(x),
    lambda y, x: _sinusoid_change(cos, x),
    keeps_zero=True,
)
cos: Elementwise = _function(
    "cos",
    lambda y, x: -sin(x),
    lambda y, x: -_sinusoid_change(sin, x),
)
tanh: Elementwise = _function(
    "tanh",
    lambda y, x: 1 - y * y,
    lambda y, x: small_tanh(x.by) * (1 - y.now * y.was),
    resumed=lambda was, x: tanh_from(x.now, small_tanh(x.by), was),
    keeps_zero=True,
)
# For an argument that is usually small, as a change is.
small_tanh: Elementwise = replace(
    tanh, name="small_tanh", is_public=False, resumed=None, variant_of=tanh
)
sigmoid = _function(
    "sigmoid",
    lambda y, x: y * (1 - y),
    lambda y, x: small_tanh(0.5 * x.by) * (y.now * (1 - y.was) + y.was * (1 - y.now)),
    resumed=lambda was, x: sigmoid_from(x.now, small_tanh(0.5 * x.by), was),
)
# The same at x, given also `small_tanh` of how far x has moved (for a sigmoid, of half that), and
# the value before it did. From those, a short move takes a third of the work.
tanh_from: Elementwise = _operator("tanh_from", None, 3, cost=TRANSCENDENTAL, variant_of=tanh)
sigmoid_from: Elementwise = replace(tanh_from, name="sigmoid_from", variant_of=sigmoid)
erf: Elementwise = _function(
    "erf", lambda y, x: multiply(2 / math.sqrt(math.pi), exp(-square(x))), _erf_change
)

# Both give NaN if either argument is, and share the gradient at a tie, as PyTorch's do.
maximum = Elementwise(
    "maximum",
    lambda g, y, a, b: _shared_at_ties(g, a > b, a < b),
    change=_larger_change,
    operands=2,
)
minimum = Elementwise(
    "minimum",
    lambda g, y, a, b: _shared_at_ties(g, a < b, a > b),
    change=_smaller_change,
    operands=2,
)
# The same, but at a tie the second argument gets it all, as for ReLU and clip.
larger = _operator(
    "larger", lambda g, y, a, b: _to_one(g, a > b), change=_larger_change, variant_of=maximum
)
smaller = _operator(
    "smaller", lambda g, y, a, b: _to_one(g, a < b), change=_smaller_change, variant_of=minimum
)

# A score, plus HIDDEN if its query's position is before its key's. As one op, it needs no mask.
causal = _operator(
    "causal", lambda g, y, x, query, key: (g, None, None), 3, change=lambda y, x, *_: x.by
)

greater = _operator("greater")
greater_equal = _operator("greater_equal")
equal = _operator("equal")
isfinite = Elementwise("isfinite")
hash = _operator("hash", operands=3, cost=SLOW)  # 24 well-mixed bits, from three whole numbers
