"""The settings of transformers' image processor, as a checkpoint's folder holds them."""

from pathlib import Path

from shoal.checkpoints.checkpoint import read_json
from shoal.models.metadata import Config


def read_processor(folder: Path) -> Config:
    nested = Config(folder, read_json(folder / "processor_config.json", required=False))
    if nested.get("image_processor"):
        return nested.section("image_processor")
    return Config(folder, read_json(folder / "preprocessor_config.json"))
