"""Which of a step's rows have which adapter, as the tables that LoRA's kernels read."""

from collections.abc import Sequence

import numpy as np

from shoal.backends.cpu.kernels.lora import TILE_ROWS
from shoal.backends.cpu.kernels.quantise import row_layout


class AdapterTiles:
    def __init__(self, capacity: int, adapters: int) -> None:
        self.count = np.zeros(1, np.int64)
        self.tiles = np.zeros((capacity, 1 + TILE_ROWS), np.int32)
        self.first_tiles = np.zeros(capacity + 1, np.int32)
        self._adapters = adapters

    def load(self, adapters: Sequence[int | None]) -> None:
        """Given each row's adapter."""
        tiles: list[list[int]] = []
        size = row_layout(len(adapters)).group_rows
        for first in range(0, len(adapters), size or 1):
            self.first_tiles[first], rows = len(tiles), dict[int, list[int]]()
            for row, adapter in enumerate(adapters[first : first + size], first):
                if adapter is not None:
                    rows.setdefault(adapter, []).append(row)
            for adapter, own in rows.items():
                if not 0 <= adapter < self._adapters:
                    raise ValueError(f"a span names adapter {adapter}, and the model has {self._adapters}")
                padded = own + own[-1:] * (TILE_ROWS - 1)
                tiles += ([adapter, *padded[at : at + TILE_ROWS]] for at in range(0, len(own), TILE_ROWS))
        self.count[0] = self.first_tiles[len(adapters)] = len(tiles)
        if tiles:
            self.tiles[: len(tiles)] = tiles
