"""The tables in which the IQ1, IQ2 and IQ3 formats look up their weights. The `gguf` package has their values."""

from functools import cache

import numpy as np
from gguf import quants

from shoal.backends.cpu.formats import GridFormat


@cache
def grid_table(format: GridFormat) -> bytes:
    """4 bytes for each index. An octet has its first quad's codes in the low nibbles, and its second's in the high."""
    kind = getattr(quants, format.name)
    kind.init_grid()
    codes = np.searchsorted(kind.grid_map, kind.grid[0, 0]).astype(np.uint8)
    if not format.has_signs:
        # IQ1's weights are -1, 0 or 1, plus an eighth, or minus an eighth if the index's top bit is set.
        codes = np.concatenate([4 * codes + 1, 4 * codes])
    return bytes((codes[:, :4] | codes[:, 4:] << 4 if format.index_columns == 8 else codes).tobytes())
