"""The arrays that a step needs on the device."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from numpy.typing import NDArray

from shoal.backends.common.eager.library import Array
from shoal.backends.common.step_tables import StepTables

T = TypeVar("T")
ToDevice = Callable[[NDArray[Any]], Array]


class StepInputs:
    """Every value of a step reaches the operators through `get`, so a recorded step can be given another's."""

    def __init__(self, step: StepTables, to_device: ToDevice) -> None:
        self.step, self._to_device = step, to_device
        self._made: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[StepTables, ToDevice], T]) -> T:
        """What `make` gave the first time. It must read no step but the one that it is given."""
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
