"""What an eager runtime supplies."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from numpy.typing import NDArray

from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.tensor import Tensor
from shoal.models.primitives import Activation

Array = Any  # the runtime's own
Matmul = Callable[[Array], Array]


class RowPool(Protocol):
    """Rows on the device that outlive a step. One that was never written may hold anything."""

    def rows(self, count: int) -> Array:
        """An array with at least its first `count` rows. Let go of it before the next `write`."""

    def write(self, indices: Array, rows: Array) -> None:
        """Within the count that `rows` was last given."""


class ArrayLibrary(ABC):
    """A runtime on one device. Floats have its working precision, unless they are said to be float32."""

    xp: Any  # its module, for the functions that all runtimes name as NumPy does

    @abstractmethod
    def computing(self) -> AbstractContextManager[object]:
        """Surrounds every use of the device."""

    @abstractmethod
    def close(self) -> None:
        """Give back the memory of the arrays that have been dropped."""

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
        """On [spans, heads, tokens, size], with fewer heads of keys than of queries. Values may have another size."""
