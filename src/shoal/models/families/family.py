"""What a family of language models supplies. docs/families.md says how to add one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from shoal.models.building.builder import ModelBuilder
from shoal.models.building.gguf_config import plain_gguf_config
from shoal.models.metadata import Config, TensorLoader
from shoal.models.spec import Model


@dataclass(frozen=True)
class Family:
    build: Callable[[ModelBuilder], Model]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for what a config.json leaves out
    gguf: str | None = None  # its general.architecture, if it has one of its own
    # A GGUF file's metadata under transformers' names, so that `build` serves both.
    gguf_config: Callable[[Config, TensorLoader], Mapping[str, Any]] = plain_gguf_config
    wrappers: tuple[str, ...] = ()  # the model_type of multimodal checkpoints whose text model is of this family
    unused: tuple[str, ...] = ()  # prefixes of tensors that generating text doesn't need, such as a vision tower's
    # Settings that its config.json spells in its own way, under the keys that `ModelBuilder` reads.
    usual_keys: Callable[[Config], Mapping[str, Any]] = lambda config: {}
    gguf_aliases: tuple[str, ...] = ()  # further architectures that its GGUF files may have
    # Reads any multi-token prediction head of the model that `build` gave. The builder has the skipped tensors again.
    mtp: Callable[[ModelBuilder, Model], Model | None] = lambda builder, model: None
