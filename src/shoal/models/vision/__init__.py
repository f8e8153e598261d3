"""Vision towers, which turn a picture into rows for a language model's prompt.

Those in `siglip` read square tiles of a fixed size. The others read a picture whole, as a grid of any shape.
"""

from shoal.models.vision import gemma4, muse, pixtral, qwen, siglip

_GRID = gemma4.VISION_TOWER, muse.VISION_TOWER, pixtral.VISION_TOWER, qwen.QWEN2_5_TOWER, qwen.QWEN3_TOWER

# By the model_type of config.json.
FIXED_VISION_TOWERS = siglip.FROM_FOLDER
GRID_VISION_TOWERS = {model_type: each for each in _GRID for model_type in each.model_types}
# By the projector_type of an mmproj file. Each raises if the file is not for the text model.
PROJECTORS = siglip.FROM_MMPROJ | {each.projector_type: each.from_mmproj for each in _GRID}
