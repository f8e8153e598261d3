"""What the recorder is told about a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

# The tiny tokenizer's.
VOCABULARY = {"vocab_size": 260, "bos_token_id": 258, "eos_token_id": 257, "pad_token_id": 256}


@dataclass(frozen=True)
class GgufLayout:
    flags: Sequence[str] = ()  # of convert_hf_to_gguf.py
    # Changes ({key: [value, *types]}, {name: [format, shape]}) in place, to a layout that older converters wrote.
    edit: Callable[[dict, dict], None] | None = None
    tolerance: float = 0.003  # of the median difference between transformers and either reader of the converted file
    raw_config: bool = False  # the converter reads config.json itself, as it did before transformers knew the family


@dataclass(frozen=True)
class Case:
    config: Mapping  # config.json, with "architectures"
    seed: int = 0
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # of values, by a pattern in the name
    native: bool = False  # the config and tensors as transformers holds them, and not in the published layout
    # Changes {name: [format, shape]} in place, where published files differ from what transformers saves.
    edit: Callable[[dict], None] | None = None
    gguf: Mapping[str, GgufLayout] = field(default_factory=lambda: {"default": GgufLayout()})
    unread: str = "^$"  # a pattern of the tensors that `edit` adds and transformers has no use for
    load_options: Mapping = field(default_factory=dict)  # of from_pretrained


@dataclass(frozen=True)
class Published:
    config: Mapping
    source: str  # where the config was found
    edit: Callable[[dict], None] | None = None
    unused: str = r"visual\.|vision|audio|multi_modal_projector|mtp\."  # tensors that are not the text model's
