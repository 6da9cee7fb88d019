"""The elementwise ops on vectors, each good to a few units of rounding.

No multiply and add are merged across ops. A value is then the same in whichever kernel
computes it, which keeps an error that should be zero exactly zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir

from deepity.backends.cpu.emitter import I32, Emitter, Int, Real
from deepity.backends.formulas import HASH_MULTIPLIERS, erf_of_magnitude, hash_words, horner
from deepity.compiler.ir.node import Op
from deepity.compiler.trace import elementwise as ew


class _Format(NamedTuple):
    mantissa_bits: int
    exponent_bias: int
    exp_terms: int
    log_terms: int
    ln2_high: float  # few enough bits that its product with an exponent is exact
    ln2_low: float
    tanh_series_ends: float
    tanh_saturates: float
    sin_terms: int
    pi_parts: tuple[float, float, float]


_FORMATS = {
    4: _Format(
        23,
        127,
        7,
        5,
        0.693359375,
        -2.1219444005469057e-4,
        0.25,
        10.0,
        7,
        (3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15),
    ),
    8: _Format(
        52,
        1023,
        13,
        11,
        0.6931471803691238,
        1.9082149292705877e-10,
        0.035,
        20.0,
        11,
        (math.pi, 1.2246467991473532e-16, -2.9947698097183397e-33),
    ),
}

# erf(x) / x as a ratio of polynomials in x^2: a minimax fit up to 4, within 3e-8 before rounding.
_ERF_FRACTION = (
    (1.12837923, 0.192935199, 0.053019464, 0.0038564126, 0.000283824105, 1.98988141e-06),
    (1.0, 0.504317164, 0.115096211, 0.0151539249, 0.00117875822, 3.74130614e-05),
)
_ERF_PASSES_ONE = 4.5

_TANH_SERIES = -1 / 3, 2 / 15, -17 / 315, 62 / 2835
_SHORT_MOVE = 0.25  # up to which the addition theorem magnifies rounding by under 2
_LARGEST_ANGLE = 1e4  # beyond this, the C library takes over


def evaluate(e: Emitter, op: Op, *args: Real) -> Real:
    value = FORMULAS[op](e, *args)
    return value.select(e.vector(1), 0) if isinstance(value, Int) else value


def larger(a: Real, b: Real) -> Real:
    return ((b > a) | b.differs(b)).select(b, a)


def _smaller(a: Real, b: Real) -> Real:
    return ((b < a) | b.differs(b)).select(b, a)


def _exp(e: Emitter, x: Real) -> Real:
    form = _FORMATS[e.itemsize]
    bias, terms = form.exponent_bias, [1 / math.factorial(k) for k in range(2, form.exp_terms + 1)]
    # Half the power of two is built, since the whole may overflow where the result does not.
    x = _clamped(x, (1 - bias) * math.log(2), (bias + 1.25) * math.log(2))
    half_power, r = _reduced(e, x, shift=-1)
    pairs = [e.fma(r, odd, even) for even, odd in zip(terms[::2], terms[1::2], strict=True)]
    return half_power * e.fma(e.fma(r * r, _polynomial(e, r * r, pairs), r), 2, 2)


def _tanh(e: Emitter, x: Real) -> Real:
    limit = _FORMATS[e.itemsize].tanh_saturates
    power, r = _reduced(e, _clamped(x + x, -2 * limit, 2 * limit), is_exact=False)
    (even, odd), less, more = _pade(e, r), power - 1, power + 1
    return e.fma(more, odd, less * even) / e.fma(less, odd, more * even)


def _small_tanh(e: Emitter, x: Real) -> Real:
    """Taylor's series, which spares the rest where it serves a whole vector."""
    squared = x * x
    series = e.fma(x * squared, _polynomial(e, squared, _TANH_SERIES), x)
    is_large = squared > _FORMATS[e.itemsize].tanh_series_ends ** 2
    return _seldom(e, is_large, lambda: _tanh(e, x), series)


def _tanh_from(e: Emitter, x: Real, t: Real, y: Real) -> Real:
    return _seldom(e, t * t > _SHORT_MOVE**2, lambda: _tanh(e, x), (y + t) / e.fma(y, t, 1))


def _sigmoid_from(e: Emitter, x: Real, t: Real, y: Real) -> Real:
    near = e.fma(y, t, y) / e.fma(e.fma(y, 2, -1), t, 1)
    return _seldom(e, t * t > _SHORT_MOVE**2, lambda: _sigmoid(e, x), near)


def _sigmoid(e: Emitter, x: Real) -> Real:
    bias = _FORMATS[e.itemsize].exponent_bias
    power, r = _reduced(e, -_clamped(x, -(bias + 1) * math.log(2), (bias - 1) * math.log(2)))
    even, odd = _pade(e, r)
    return (even - odd) / e.fma(power, even + odd, even - odd)


def _sqrt(e: Emitter, x: Real) -> Real:
    if (e.target.vector_bytes, e.itemsize) != (64, 4) or not e.target.has("avx512f"):
        return e.math("sqrt", x)
    # Adam is bound by the divider, so this refines the processor's estimate without it.
    estimate = _estimated_inverse_root(e, x)
    root = x * estimate
    refined = e.fma(root, e.fma(root, -0.5 * estimate, 0.5), root)
    return (x.equals(0) | x.equals(math.inf)).select(x, refined)


def _estimated_inverse_root(e: Emitter, x: Real) -> Real:
    if (lanes := x.ir.type.count) > 16:
        halves = (e.shuffle(x, x, range(at, at + lanes // 2)) for at in (0, lanes // 2))
        low, high = (_estimated_inverse_root(e, half) for half in halves)
        return e.shuffle(low, high, range(lanes))
    all_lanes = ir.IntType(16)(-1)
    return Real(
        e.builder, e.intrinsic("x86.avx512.rsqrt14.ps.512", x.ir.type, x.ir, x.ir, all_lanes)
    )


def _erf(e: Emitter, x: Real) -> Real:
    if e.itemsize == 4:
        x = _clamped(x, -_ERF_PASSES_ONE, _ERF_PASSES_ONE)
        above, below = (_polynomial(e, x * x, terms) for terms in _ERF_FRACTION)
        return _clamped(x * above / below, -1, 1)
    size = erf_of_magnitude(
        e.math("fabs", x), e.itemsize, partial(_exp, e), partial(_polynomial, e)
    )
    return e.math("copysign", size, x)


def _log(e: Emitter, x: Real) -> Real:
    """With x = m 2^k and s = (m - 1) / (m + 1), log x = k log 2 + 2 (s + s^3/3 + ...)."""
    form = _FORMATS[e.itemsize]
    biased = e.bits(x * math.sqrt(2)) >> form.mantissa_bits
    biased = biased.at_most(2 * form.exponent_bias + 1) - form.exponent_bias
    m = e.from_bits(e.bits(x) - (biased << form.mantissa_bits))
    k = Real(e.builder, e.builder.sitofp(biased.ir, e.vector_type))
    s = (m - 1) / (m + 1)
    series = s * _polynomial(e, s * s, [2 / (2 * n + 1) for n in range(form.log_terms)])
    finite = e.fma(k, form.ln2_high, e.fma(k, form.ln2_low, series))
    edge = x.equals(0).select(e.vector(-math.inf), (x > 0).select(x, math.nan))
    return ((x > 0) & (x < math.inf)).select(finite, edge)


def _sinusoid(name: str, e: Emitter, x: Real) -> Real:
    """Either is sin(r), with r within a quarter turn, times -1 for each half turn removed."""
    form, phase = _FORMATS[e.itemsize], 0.5 * (name == "cos")
    rounder = 1.5 * 2**form.mantissa_bits
    rounded = e.fma(x, 1 / math.pi, phase) + rounder
    r = x
    for part in form.pi_parts:
        r = e.math("fma", rounded - rounder - phase, -part, r)
    terms = [(-1) ** k / math.factorial(2 * k + 1) for k in range(form.sin_terms)]
    sign = e.bits(rounded) << (8 * e.itemsize - 1)
    reduced = e.from_bits(e.bits(r * _polynomial(e, r * r, terms)) ^ sign)
    return _seldom(e, e.math("fabs", x) > _LARGEST_ANGLE, lambda: e.math(name, x), reduced)


def _hash(e: Emitter, *args: Real) -> Real:
    integers = ir.VectorType(I32, e.lanes)
    words = [Int(e.builder, e.builder.fptosi(x.ir, integers)) for x in args]
    mixed = hash_words(words, [words[0].like(m - 2**32) for m in HASH_MULTIPLIERS])
    return Real(e.builder, e.builder.sitofp(mixed.ir, e.vector_type))


FORMULAS: dict[Op, Callable[..., Real | Int]] = {
    ew.broadcast: lambda e, x: x,
    ew.stop_gradient: lambda e, x: x,
    ew.where: lambda e, c, a, b: c.differs(0).select(a, b),
    ew.causal: lambda e, x, query, key: x + (query < key).select(e.vector(ew.HIDDEN), 0),
    ew.negative: lambda e, x: -x,
    ew.add: lambda e, a, b: a + b,
    ew.subtract: lambda e, a, b: a - b,
    ew.multiply: lambda e, a, b: a * b,
    ew.divide: lambda e, a, b: a / b,
    ew.abs: lambda e, x: e.math("fabs", x),
    ew.square: lambda e, x: x * x,
    ew.sqrt: _sqrt,
    ew.log: _log,
    ew.exp: _exp,
    ew.sin: partial(_sinusoid, "sin"),
    ew.cos: partial(_sinusoid, "cos"),
    ew.tanh: _tanh,
    ew.small_tanh: _small_tanh,
    ew.sigmoid: _sigmoid,
    ew.tanh_from: _tanh_from,
    ew.sigmoid_from: _sigmoid_from,
    ew.erf: _erf,
    ew.maximum: lambda e, a, b: larger(a, b),
    ew.minimum: lambda e, a, b: _smaller(a, b),
    ew.greater: lambda e, a, b: a > b,
    ew.greater_equal: lambda e, a, b: a >= b,
    ew.equal: lambda e, a, b: a.equals(b),
    ew.isfinite: lambda e, x: (x - x).equals(0),
    ew.hash: _hash,
}


def _seldom(e: Emitter, chosen: Int, value: Callable[[], Real], otherwise: Real) -> Real:
    """A choice whose first `value` is worked out only if some lane has chosen it."""
    result = e.variable(otherwise)
    with e.when(e.lanes_set(chosen).differs(0)):
        result.value = chosen.select(value(), otherwise)
    return result.value


def _reduced(e: Emitter, x: Real, shift: int = 0, is_exact: bool = True) -> tuple[Real, Real]:
    """2^(n + shift) and a small r, such that exp(x) = 2^n exp(r).

    Unless it `is_exact`, r is off by n times the rounding of log 2.
    """
    form = _FORMATS[e.itemsize]
    # Adding this rounds to a whole number and leaves the biased exponent in the lowest bits.
    rounder = 1.5 * 2**form.mantissa_bits + form.exponent_bias + shift
    rounded = e.fma(x, 1 / math.log(2), rounder)
    for part in (form.ln2_high, form.ln2_low) if is_exact else (math.log(2),):
        x = e.fma(rounded - rounder, -part, x)
    return e.from_bits(e.bits(rounded) << form.mantissa_bits), x


def _pade(e: Emitter, r: Real) -> tuple[Real, Real]:
    """exp(r) is (even + odd) / (even - odd). A short chain, where one must divide anyway."""
    order = _FORMATS[e.itemsize].exp_terms // 2
    terms = [math.comb(order, k) / math.perm(2 * order, k) for k in range(order + 1)]
    return _polynomial(e, r * r, terms[::2]), r * _polynomial(e, r * r, terms[1::2])


def _polynomial(e: Emitter, x: Real, coefficients: Sequence[Any]) -> Real:
    return horner(x, coefficients, e.fma)  # type: ignore[no-any-return]


def _clamped(x: Real, low: float, high: float) -> Real:
    return _smaller(larger(x, x.like(low)), x.like(high))
