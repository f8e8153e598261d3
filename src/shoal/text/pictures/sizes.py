"""The sizes that a picture is scaled to, rounded as transformers rounds them."""

import math

from shoal.models.spec import PictureSpec

Size = tuple[int, int]  # width and height


def resizes(size: Size, spec: PictureSpec) -> list[Size]:
    """The size after each resize."""
    if spec.is_grid:
        across, down = _grid(size, spec)
        # Only a side that was raised to one tile can have pushed the other too far.
        return [(min(across, spec.max_rows) * spec.tile, min(down, spec.max_rows) * spec.tile)]
    width, height = size
    wide = width >= height
    if spec.style == "stretch":
        return []
    if spec.style == "crop":
        sizes = [(int(spec.edge * max(size) / min(size)), spec.edge)]
    else:
        shorter = int(spec.edge / (width / height) if wide else spec.edge * (width / height))
        sizes = [(spec.edge, max(shorter + shorter % 2, 1))]
    if spec.style == "tiles":
        (long, short), longer = sizes[0], math.ceil(spec.edge / spec.tile) * spec.tile
        shorter = int(longer / (long / short) if wide else longer * (short / long))
        sizes.append((longer, max(math.ceil(shorter / spec.tile), 1) * spec.tile))
    return sizes if wide else [(short, long) for long, short in sizes]


def _grid(size: Size, spec: PictureSpec) -> list[int]:
    """Tiles across and down."""
    tile, area, max_area = spec.tile, math.prod(size), spec.max_rows * spec.tile**2
    if spec.style == "fill":
        grid = [math.floor(math.sqrt(max_area / area) * side / tile) for side in size]
        return grid if all(grid) else [side // min(size) for side in size]
    if spec.style == "fit":
        excess = max(max(size) / spec.edge, 1)
        grid = [math.ceil(max(math.floor(side / excess), 1) / tile) for side in size]
    else:
        grid = [round(side / tile) for side in size]
        if math.prod(grid) < spec.min_rows:
            grid = [math.ceil(side * math.sqrt(spec.min_rows * tile**2 / area) / tile) for side in size]
    if math.prod(grid) > spec.max_rows:
        grid = [max(math.floor(side / math.sqrt(area / max_area) / tile), 1) for side in size]
    return grid
