"""Tells a draft head that has files of its own from a model: by its contents, or by a GGUF file's name."""

import re
from collections.abc import Mapping
from typing import Any

from shoal.checkpoints.checkpoint import Checkpoint

MTP_HEAD, EAGLE3_HEAD, GEMMA4_ASSISTANT = "MTP head", "EAGLE-3 head", "Gemma 4 assistant"

_BY_GGUF_ARCHITECTURE = {"eagle3": EAGLE3_HEAD, "gemma4-assistant": GEMMA4_ASSISTANT}
_HEAD_FILE = re.compile(r"(^|/)((mtp|eagle3)[-/]|draft/[^/]*-mtp-)[^/]*\.gguf$", re.IGNORECASE)


def is_head_file(name: str) -> bool:
    """Whether a file has the name that llama.cpp gives a head beside its model. An assistant's starts with mtp-."""
    return bool(_HEAD_FILE.search(name))


def head_name(checkpoint: Checkpoint) -> str | None:
    """The kind of head that a checkpoint holds, or None if it is a model."""
    if checkpoint.kind != "gguf":
        return head_name_in_config(checkpoint.metadata)
    architecture = str(checkpoint.metadata.get("general.architecture"))
    if architecture in _BY_GGUF_ARCHITECTURE:
        return _BY_GGUF_ARCHITECTURE[architecture]
    # An MTP head's file has its model's metadata, and none of its layers.
    has_mtp = checkpoint.metadata.get(f"{architecture}.nextn_predict_layers")
    return MTP_HEAD if has_mtp and not any(name.startswith("blk.0.") for name in checkpoint.tensors) else None


def head_name_in_config(config: Mapping[str, Any]) -> str | None:
    """The kind of head that a config.json describes. The first EAGLE-3 heads call themselves LlamaForCausalLM."""
    if config.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant"):
        return GEMMA4_ASSISTANT
    if kind := config.get("speculators_model_type"):
        return EAGLE3_HEAD if kind == "eagle3" else None
    names = str(config.get("architectures")).lower()
    has_other_kind = any(word in names for word in ("dflash", "dspark"))
    return EAGLE3_HEAD if "eagle3" in names or (config.get("draft_vocab_size") and not has_other_kind) else None
