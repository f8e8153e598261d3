"""What an eager framework supplies on its device, and how a step's inputs get there."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

from numpy.typing import NDArray

from shoal.backends.common.step_tables import StepTables
from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.tensor import Tensor
from shoal.models.parts import Activation

T = TypeVar("T")
Array = Any  # the framework's own
Matmul = Callable[[Array], Array]
ToDevice = Callable[[NDArray[Any]], Array]


class RowPool(Protocol):
    """Rows on the device that outlive a step. A row that was never written may hold anything."""

    def rows(self, count: int) -> Array:
        """An array with at least the first `count` rows. Drop it before the next `write`."""

    def write(self, indices: Array, rows: Array) -> None:
        """Overwrite some rows. The indices must be below the count that `rows` was last given."""


class Framework(ABC):
    """MLX or PyTorch on one device. Floats have its working precision unless `float32` is set."""

    xp: Any  # the framework's module, for the functions that both name as NumPy does

    @abstractmethod
    def computing(self) -> AbstractContextManager[object]:
        """A context that must surround every use of the device."""

    @abstractmethod
    def close(self) -> None:
        """Release the memory of the arrays that have been dropped."""

    @abstractmethod
    def to_device(self, values: NDArray[Any], *, float32: bool = False) -> Array: ...

    @abstractmethod
    def to_host(self, x: Array) -> Floats: ...

    @abstractmethod
    def cast(self, x: Array, *, float32: bool = False) -> Array: ...

    @abstractmethod
    def new_pool(self, shape: tuple[int, ...], *, float32: bool = False) -> RowPool: ...

    @abstractmethod
    def load_matmul(self, weights: tuple[Tensor, ...]) -> Matmul:
        """A function that multiplies by several matrices of one format, stacked."""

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
