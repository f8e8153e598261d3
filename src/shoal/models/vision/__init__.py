"""Vision towers that read a picture whole, as a grid of patches of any shape."""

from shoal.models.vision import gemma4, pixtral, qwen3_5
from shoal.models.vision.reading import GridTower

_ALL = gemma4.TOWER, pixtral.TOWER, qwen3_5.TOWER

GRID_TOWERS: dict[str, GridTower] = {kind: tower for tower in _ALL for kind in tower.model_types}
GRID_PROJECTORS = {tower.projector_type: tower.from_mmproj for tower in _ALL}
