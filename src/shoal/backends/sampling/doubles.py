"""What the sampling kernels do with float64 arrays. Ranks come from bisection, which unlike a sort vectorises."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from shoal.backends.jit.code import F64, I32, I64, Value
from shoal.backends.jit.simd import LANES, Simd
from shoal.models import maths

_SIGN = -(1 << 63)
_ROUNDING_MAGIC = 1.5 * 2**52
_LN2_HIGH, _LN2_LOW = (
    6.93147180369123816490e-01,
    1.90821492927058770002e-10,
)  # the first has 32 bits, so n x it is exact


def exp(x: Value) -> Value:
    """e**x for x <= 0, to float64's last bit or two, and 0 below e**-700."""
    shifted = x * maths.LOG2_E + _ROUNDING_MAGIC
    twos = shifted - _ROUNDING_MAGIC
    rest, power = x - twos * _LN2_HIGH - twos * _LN2_LOW, x.coerce(0.0)
    for term in range(13, -1, -1):
        power = power * rest + 1 / math.factorial(term)
    return (power * (shifted.bitcast(I64) + 1023 << 52).bitcast(F64)).where(x > -700.0, 0.0)


@dataclass(frozen=True)
class Doubles:
    """An array that may be read for a vector past its end."""

    v: Simd
    address: Value
    count: Value

    def __getitem__(self, index: Value) -> Value:
        return self.v.load(self.address + index * 8, F64)

    def __setitem__(self, index: Value, value: Value) -> None:
        self.v.store(self.address + index * 8, value)

    def highest(self) -> Value:
        highest = self.v.variable(self.v.constant(-math.inf, F64, LANES))
        for values in self._vectors():
            highest.set(highest.get().at_least(values))
        return self.v.reduce(highest.get(), Value.at_least)

    def total(self) -> Value:
        """Summed in order, as `draw` sums."""
        total = self.v.variable(self.v.constant(0.0, F64))
        for index in self.v.range(0, self.count):
            total.set(total.get() + self[index])
        return total.get()

    def draw(self, quantile: Value) -> tuple[Value, Value]:
        """An index chosen in proportion to these weights, and the quantile within its share. A 0 is never chosen."""
        v, point = self.v, quantile.at_most(1 - 1e-12) * self.total()
        index, mass = v.variable(0), v.variable(v.constant(0.0, F64))
        with v.loop() as break_if:
            mass.set(mass.get() + self[index.get()])
            break_if((mass.get() > point) | (index.get() + 1 >= self.count))
            index.set(index.get() + 1)
        return index.get(), (1.0 - (mass.get() - point) / self[index.get()]).at_least(0.0)

    def kth_highest(self, k: Value) -> Value:
        """Of values that float32 can hold: a floor that only the k highest and their ties reach. NaN if too few."""
        return self._highest_floor(k, lambda values: values.coerce(1.0), bits=35)

    def last_within(self, mass: Value) -> Value:
        """The least of the highest weights that together reach `mass`. NaN if all of them don't."""
        return self._highest_floor(mass, lambda weights: weights, bits=64)

    def _highest_floor(self, wanted: Value, measure: Callable[[Value], Value], *, bits: int) -> Value:
        """Sets the floor's leading bits one at a time, in a code that sorts as the floats do."""
        v, code = self.v, self.v.variable(0)

        def decoded(code: Value) -> Value:
            return (code ^ v.constant(_SIGN).where(code < 0, -1)).bitcast(F64)

        for bit in v.range(0, bits):
            trial, total = code.get() | v.constant(_SIGN) >> bit, v.variable(v.constant(0.0, F64, LANES))
            floor = decoded(trial)
            for values in self._vectors():
                total.set(total.get() + measure(values).where(values >= floor, 0.0))
            code.set(trial.where(v.reduce(total.get(), Value.__add__) >= wanted, code.get()))
        return decoded(code.get())

    def _vectors(self) -> Iterator[Value]:
        """Lanes past the end are NaN, which fails every comparison."""
        v, whole = self.v, self.count // LANES * LANES
        for first in v.range(0, whole, LANES):
            yield v.load(self.address + first * 8, F64, LANES)
        is_inside = v.lane_numbers() < (self.count - whole).to(I32)
        yield v.load(self.address + whole * 8, F64, LANES).where(is_inside, math.nan)
