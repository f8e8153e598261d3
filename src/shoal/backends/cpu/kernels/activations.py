"""Activation functions on vectors. Each propagates NaN."""

import math
from collections.abc import Sequence

from shoal.jit.code import Value
from shoal.jit.simd import Simd
from shoal.models import maths
from shoal.models.parts import Activation

# Abramowitz and Stegun's 7.1.26, highest power first: erfc(z) = t P(t) exp(-z**2) within 1.5e-7, t = 1 / (1 + pz).
_ERFC, _ERFC_P = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592), 0.3275911
# The Taylor series of tanh(x) / x in x**2, highest power first; within 1e-7 for |x| < 0.5.
_TANH = (21844 / 6081075, -1382 / 155925, 62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0)


def activate(v: Simd, activation: Activation | None, x: Value) -> Value:
    match activation:
        case None:
            return x
        case "relu2":
            positive = x.at_least(0.0)
            return positive * positive
        case "softplus":
            return _softplus(v, x)
        case "sigmoid":
            return 1.0 / (1.0 + exp(v, x, -1.0))
        case "silu" | "quick_gelu":
            return x / (1.0 + exp(v, x, -1.702 if activation == "quick_gelu" else -1.0))
        case "gelu_tanh":
            return x / (1.0 + exp(v, x * v.fma(x * x, 0.044715, 1.0), -2 * math.sqrt(2 / math.pi)))
        case "gelu":
            t = 1.0 / v.fma(x.at_least(0.0 - x), _ERFC_P / math.sqrt(2), 1.0)
            tail = _polynomial(v, [coefficient / 2 for coefficient in _ERFC], t) * t * exp(v, x * x, -0.5)
            return x * (1.0 - tail).where(x > 0.0, tail)


def exp(v: Simd, x: Value, multiplier: float = 1.0) -> Value:
    """exp(multiplier * x), clamped to between 2**-100 and 2**100."""
    return v.exp2((x * (multiplier * maths.LOG2_E)).at_least(-100.0).at_most(100.0))


def tanh(v: Simd, x: Value) -> Value:
    """Near 0 the formula with `exp` loses precision, so a series is used there."""
    square = x * x
    return (x * _polynomial(v, _TANH, square)).where(square < 0.25, 1.0 - 2.0 / (exp(v, x, 2.0) + 1.0))


def _softplus(v: Simd, x: Value) -> Value:
    """max(x, 0) + ln(1 + u) with u = exp(-|x|), by the series of ln(1 + u) = 2 atanh(u / (2 + u))."""
    u = v.exp2((x.at_most(0.0 - x) * maths.LOG2_E).at_least(-60.0))
    ratio = u / (u + 2.0)
    series = x.coerce(2 / 15)
    for power in range(13, 0, -2):
        series = v.fma(series, ratio * ratio, 2 / power)
    return v.fma(series, ratio, x.at_least(0.0))


def _polynomial(v: Simd, coefficients: Sequence[float], x: Value) -> Value:
    total = x.coerce(coefficients[0])
    for coefficient in coefficients[1:]:
        total = v.fma(total, x, coefficient)
    return total
