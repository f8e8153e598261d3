"""Elementary functions with the same bits on every platform.

Those of C libraries and of NumPy differ in the last place between systems, versions and processors. These use only
software decimal arithmetic and the float operations that IEEE 754 defines exactly.
"""

import math
from collections.abc import Iterable
from decimal import Context, Decimal
from functools import cache

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[np.float64]

LOG2_E = 1.4426950408889634

_DECIMAL = Context(prec=24, traps=[])
# These add up to pi / 2. The first two have 27 bits, so their products with a count of quarter turns are exact.
_QUARTER_TURN = tuple(map(float.fromhex, ("0x1.921fb54p+0", "0x1.10b461p-30", "0x1.a62633145c06ep-58")))
_COSINE, _SINE = ([1 / math.factorial(n) for n in range(last, -1, -2)] for last in (16, 17))  # in powers of -x**2


def exp(x: float) -> float:
    return float(_DECIMAL.exp(Decimal(float(x))))


def log(x: float) -> float:
    return float(_DECIMAL.ln(Decimal(float(x))))


def log_sum_exp(values: Iterable[float]) -> float:
    *others, peak = sorted(values)
    if not (others and peak > -math.inf):
        return peak
    return peak + log(math.fsum([1, *(exp(each - peak) for each in others)]))


def powers(base: float, exponents: Doubles) -> Doubles:
    logarithm = _DECIMAL.ln(Decimal(base))
    return np.array([float(_DECIMAL.exp(_DECIMAL.multiply(logarithm, Decimal(x)))) for x in exponents.tolist()])


@cache  # an eager back end calls this in every step's forward pass
def inverse_sqrt(x: float) -> float:
    return float(_DECIMAL.divide(1, _DECIMAL.sqrt(Decimal(x))))


def cos_and_sin(angles: Doubles) -> tuple[Doubles, Doubles]:
    """Accurate to 3e-16, for angles under 2**26."""
    quarters, rest = np.rint(angles * (2 / math.pi)), angles
    for part in _QUARTER_TURN:
        rest = rest - quarters * part
    square = -rest * rest
    cos, sin = np.polyval(_COSINE, square), rest * np.polyval(_SINE, square)
    turns = quarters.astype(np.int64)
    cos, sin = np.where(turns & 1, -sin, cos), np.where(turns & 1, cos, sin)
    sign = 1 - (turns & 2)
    return cos * sign, sin * sign
