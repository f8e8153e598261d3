"""Finds the LoRA adapters that a model is loaded with."""

import os
from collections.abc import Mapping
from pathlib import Path

from shoal._errors import RequestError
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.lora import locate_lora
from shoal.engine.loaded_model import OWN_ADAPTER


def adapter_paths(checkpoint: Checkpoint, named: Mapping[str, str | os.PathLike[str]]) -> dict[str, Path]:
    if checkpoint.adapter_file and named:
        raise RequestError("this Ollama model has an adapter of its own; give --lora its base model", "adapters")
    if checkpoint.adapter_file:
        return {OWN_ADAPTER: checkpoint.adapter_file}
    return {name: locate_lora(source) for name, source in named.items()}


def only_adapter(named: Mapping[str, object], command: str) -> str | None:
    """For a command that gives every prompt to the same model."""
    if len(named) > 1:
        raise RequestError(f"`shoal {command}` takes one --lora; to mix adapters, use `shoal serve`", "adapters")
    return next(iter(named), None)
