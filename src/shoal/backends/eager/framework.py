"""What an eager framework supplies on its device, and how a step's inputs get there."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from itertools import accumulate, pairwise
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from shoal.backends.common.routing import RoutingOps
from shoal.backends.common.step_tables import StepTables
from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.tensor import Tensor
from shoal.models.parts import Activation, Linear, Mlp

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Array = Any  # the framework's own
Function = Callable[[Array], Array]
# Takes x, each token's chosen experts and their weights, and any residual.
RoutedExperts = Callable[[Array, Array, Array, Array | None], Array]
ToDevice = Callable[[NDArray[Any]], Array]


class RowPool(Protocol):
    """Rows on the device that outlive a step. A row that was never written may hold anything."""

    def rows(self, count: int) -> Array:
        """An array with at least the first `count` rows. Drop it before the next `write`."""

    def write(self, indices: Array, rows: Array) -> None:
        """Overwrite some rows. The indices must be below the count that `rows` was last given."""


class Projection(Protocol):
    """Linears of one `Framework.kind_of` that have the same input."""

    def __call__(self, x: Array, residual: Array | None = None, *, float32: bool = False) -> Sequence[Array]:
        """Each linear's result. With `float32`, it is not rounded to the working precision if that can be helped."""

    def take(self, indices: Array) -> Array:
        """Rows of its matrix, as floats."""


class StackedLinears:
    """A `Projection` from functions of the stacked matrices."""

    def __init__(self, framework: "Framework", linears: Sequence[Linear], multiply: Function, take: Function) -> None:
        self._multiply, self._take = multiply, take
        self._bounds = list(pairwise(accumulate((linear.weight.rows for linear in linears), initial=0)))
        self._bias = None if (bias := stacked_biases(linears)) is None else framework.to_device(bias)

    def __call__(self, x: Array, residual: Array | None = None, *, float32: bool = False) -> Sequence[Array]:
        whole = self._multiply(x) if self._bias is None else self._multiply(x) + self._bias
        if len(self._bounds) == 1:
            return [whole if residual is None else whole + residual]
        return [whole[:, start:stop] for start, stop in self._bounds]

    def take(self, indices: Array) -> Array:
        return self._take(indices)


def stacked_biases(linears: Sequence[Linear], multiple: int = 1) -> Floats | None:
    """The linears' biases end to end, each padded to a `multiple`. None if none has one."""
    if not any(linear.bias for linear in linears):
        return None
    biases = (each.bias.dense().ravel() if each.bias else np.zeros(each.weight.rows, np.float32) for each in linears)
    return np.concatenate([np.pad(bias, (0, -len(bias) % multiple)) for bias in biases])


class Framework(ABC):
    """MLX or PyTorch on one device. Floats have its working precision unless `float32` is set."""

    xp: Any  # the framework's module, for the functions that both name as NumPy does
    routing: RoutingOps

    @abstractmethod
    def computing(self) -> AbstractContextManager[object]:
        """A context that must surround every use of the device. It raises `OutOfMemoryError` if that is full."""

    @abstractmethod
    def close(self) -> None:
        """Release the memory of the arrays that have been dropped."""

    @abstractmethod
    def to_device(self, values: NDArray[Any], *, float32: bool = False) -> Array: ...

    @abstractmethod
    def to_host(self, x: Array) -> Floats:
        """Wait for the device, and copy an array from it. Nothing else waits."""

    @abstractmethod
    def cast(self, x: Array, *, float32: bool = False) -> Array: ...

    @abstractmethod
    def contiguous(self, x: Array) -> Array: ...

    @abstractmethod
    def new_pool(self, shape: tuple[int, ...], *, float32: bool = False) -> RowPool: ...

    def kind_of(self, weight: Tensor) -> Hashable:
        """Matrices of one kind can be stacked."""
        return weight.format

    @abstractmethod
    def load_linears(self, linears: Sequence[Linear]) -> Projection: ...

    @abstractmethod
    def load_experts(self, experts: Sequence[Mlp]) -> RoutedExperts: ...

    def load_head_linear(self, weight: Tensor, heads: int) -> Function:
        matrices = self.to_device(weight.dense().reshape(heads, -1, weight.columns)).swapaxes(1, 2)
        return lambda x: (x.reshape(len(x), heads, -1).swapaxes(0, 1) @ matrices).swapaxes(0, 1).reshape(len(x), -1)

    def fused(self, function: F) -> F:
        """A function of arrays, with its elementwise operators joined into one kernel if the framework can do that."""
        return function

    def gated(self, x: Array | None, gate: Array, activation: Activation | None, clamp: float | None = None) -> Array:
        """x * activation(gate), or the activation alone. `clamp` is `Mlp.clamp`."""
        if clamp:
            gate, x = self.xp.clip(gate, None, clamp), self.xp.clip(x, -clamp, clamp) + 1
        gate = self.activate(gate, activation) if activation else gate
        return gate if x is None else x * gate

    def rotated(self, x: Array, positions: Array, frequencies: tuple[float, ...]) -> Array | None:
        """Plain RoPE of [tokens, heads, size], or None if the framework has no kernel for it."""
        return None

    @abstractmethod
    def row_maxima(self, x: Array) -> Array:
        """As [rows, 1]. A row with a NaN gives NaN."""

    @abstractmethod
    def descending(self, x: Array) -> Array:
        """Each row, sorted."""

    @abstractmethod
    def highest(self, x: Array, count: int) -> Array:
        """The indices of each row's highest values, in any order."""

    @abstractmethod
    def running_sums(self, x: Array) -> Array:
        """Along each row of float32 from 0 to 1."""

    @abstractmethod
    def activate(self, x: Array, activation: Activation) -> Array: ...

    @abstractmethod
    def rms_norm(self, x: Array, weight: Array | None, epsilon: float) -> Array: ...

    @abstractmethod
    def layer_norm(self, x: Array, weight: Array, bias: Array, epsilon: float) -> Array: ...

    @abstractmethod
    def attend(
        self, query: Array, key: Array, value: Array, scale: float, mask: Array | None, sinks: Array | None
    ) -> Array:
        """Grouped-query attention on [spans, heads, tokens, size]. Values may have another size than keys."""


class StepInputs:
    """A step's arrays on the device. Operators take them all from `get`, so a CUDA graph can refill them."""

    def __init__(self, step: StepTables, to_device: ToDevice) -> None:
        self.step, self._to_device = step, to_device
        self._made: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[StepTables, ToDevice], T]) -> T:
        """The result of `make`, which is called once for each key. It must read only the step that it is given."""
        if key not in self._made:
            self._made[key] = self._make(make)
        made: T = self._made[key]
        return made

    def array(self, key: Hashable, values: Callable[[StepTables], NDArray[Any]]) -> Array:
        return self.get(key, lambda step, to_device: to_device(values(step)))

    def clear(self) -> None:
        self._made.clear()

    def _make(self, make: Callable[[StepTables, ToDevice], T]) -> T:
        return make(self.step, self._to_device)
