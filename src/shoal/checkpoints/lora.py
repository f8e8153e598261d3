"""Opens a LoRA adapter: a PEFT folder, or a GGUF file as llama.cpp's convert_lora_to_gguf.py writes it."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shoal._errors import CheckpointError, ModelNotFoundError
from shoal.checkpoints import blocks, gguf_file
from shoal.checkpoints.checkpoint import files_digest, read_json, reading_files
from shoal.checkpoints.remote import hub
from shoal.checkpoints.safetensors_folder import read_header
from shoal.checkpoints.tensor import Tensor

PEFT_FILES = ("adapter_config.json", "adapter_model.safetensors")
MERGE_ADVICE = "merge it into the weights, as PEFT's merge_and_unload does"

_MAX_RANK = 1024
# PEFT's settings with which an adapter is more than a scaled product of two matrices.
_PEFT_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens", "arrow_config"),
    *("layer_replication", "target_parameters", "trainable_token_indices", "monteclora_config", "kasa_config"),
)
# Values of init_lora_weights that change the base model's weights, so that the adapter doesn't fit the published ones.
_BASE_CHANGING_INITS = ("pissa", "olora", "corda", "loftq", "lora_ga")
_PEFT_NAME = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?:embedding_)?(?P<half>[AB])(?:\.weight)?")
_GGUF_NAME = re.compile(r"(?P<module>.+)\.weight\.lora_(?P<half>[ab])")


@dataclass(frozen=True)
class LowRank:
    """What an adapter adds to a linear's output: scale x B(A(x))"""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float


@dataclass(frozen=True)
class LoraFile:
    path: Path
    architecture: str | None  # None for a PEFT folder
    modules: Mapping[str, LowRank]  # by the name of the base model's tensor, without ".weight"
    whole: Mapping[str, Tensor] = field(default_factory=dict)  # PEFT's modules_to_save, by the base tensor's name


def locate_lora(source: str | os.PathLike[str]) -> Path:
    """The folder or GGUF file of an adapter, downloaded if need be."""
    name = os.fspath(source)
    if (path := Path(name).expanduser()).exists():
        return path.parent if path.name in PEFT_FILES else path
    if not hub.could_be_id(name := hub.id_in(name)):
        raise ModelNotFoundError(f"no adapter is at {name!r}; give a PEFT folder, a .gguf file or a Hugging Face id")
    return hub.locate_adapter(name, PEFT_FILES)


def lora_digest(path: Path) -> str:
    """A digest of an adapter's files. Jobs store it, so it must not change."""
    return files_digest([path / name for name in PEFT_FILES] if path.is_dir() else [path])


def is_lora_tensor(tensor: Tensor) -> bool:
    return bool(_PEFT_NAME.fullmatch(tensor.name) or _GGUF_NAME.fullmatch(tensor.name))


def open_lora(path: Path) -> LoraFile:
    with reading_files(path):
        return _open_peft(path) if path.is_dir() else _open_gguf(path)


def _open_peft(folder: Path) -> LoraFile:
    if not (folder / PEFT_FILES[0]).is_file():
        raise CheckpointError(f"{folder} has no {PEFT_FILES[0]}; give a PEFT folder or a .gguf adapter")
    config = read_json(folder / PEFT_FILES[0])
    refused = [key for key in _PEFT_VARIANTS if config.get(key)]
    refused += [key for key, plain in (("peft_type", "LORA"), ("bias", "none")) if config.get(key, plain) != plain]
    if str(config.get("init_lora_weights")).lower().startswith(_BASE_CHANGING_INITS):
        refused.append("init_lora_weights")
    if refused:
        raise CheckpointError(
            f"{folder} has {refused[0]} = {config[refused[0]]!r:.80}, which Shoal can't apply; {MERGE_ADVICE}"
        )
    # When PEFT adapts the LM head, it also saves a frozen copy of it, as base_layer.
    tensors = {name: each for name, each in read_header(folder / PEFT_FILES[1]).items() if ".base_layer." not in name}
    whole = {name: tensors.pop(name) for name in list(tensors) if ".lora_" not in name}
    if unreadable := [name for name, each in whole.items() if each.format not in blocks.FLOAT_FORMATS]:
        raise CheckpointError(f"{folder} has {unreadable[0]!r:.120}, which is not of floats; {MERGE_ADVICE}")
    modules = {}
    for module, (a, b) in _pairs(folder, tensors, _PEFT_NAME).items():
        alpha = _number(folder, "lora_alpha", _peft_alpha(folder, config, module))
        modules[module] = LowRank(a, b, alpha / (math.sqrt(a.rows) if config.get("use_rslora") else a.rows))
    return LoraFile(
        folder, None, modules, {name.removeprefix("base_model.model."): each for name, each in whole.items()}
    )


def _peft_alpha(folder: Path, config: Mapping[str, Any], module: str) -> Any:
    """A module's alpha: that of the first regex in alpha_pattern that matches the end of its name, or lora_alpha.

    rank_pattern needs no such look-up, since the tensors' shapes give each rank.
    """
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        matching = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return next(matching, config.get("lora_alpha", 8))
    except (re.error, AttributeError):
        raise CheckpointError(
            f"{folder} has an alpha_pattern that doesn't map regular expressions to numbers"
        ) from None


def _open_gguf(path: Path) -> LoraFile:
    file = gguf_file.open_parts([path])
    if file.metadata.get("adapter.type") != "lora":
        raise CheckpointError(f"{path} is not a LoRA adapter; give a file from convert_lora_to_gguf.py")
    if "adapter.alora.invocation_tokens" in file.metadata:
        raise CheckpointError(f"{path} is an activated LoRA (aLoRA), which Shoal can't apply; use a plain one")
    alpha = _number(path, "adapter.lora.alpha", file.metadata.get("adapter.lora.alpha", 0))
    pairs = _pairs(path, file.tensors, _GGUF_NAME)
    modules = {module: LowRank(a, b, alpha / a.rows if alpha else 1.0) for module, (a, b) in pairs.items()}
    return LoraFile(path, str(file.metadata.get("general.architecture")), modules)


def _number(path: Path, key: str, value: Any) -> float:
    if type(value) not in (int, float) or not abs(value) < 1e30:
        raise CheckpointError(f"{path} has {key} = {value!r:.40} where a number is needed; export it again")
    return float(value)


def _pairs(path: Path, tensors: Mapping[str, Tensor], naming: re.Pattern[str]) -> dict[str, tuple[Tensor, Tensor]]:
    """Each module's A and B. Refuses any other tensor."""
    halves: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if not (match := naming.fullmatch(name)):
            raise CheckpointError(f"{path} has {name!r:.120}, which is neither an A nor a B; {MERGE_ADVICE}")
        if len(tensor.shape) != 2 or not blocks.can_dequantise(tensor.format):
            raise CheckpointError(
                f"{path} has {name!r:.120} as {tensor.format} {tensor.shape}, not a readable matrix; {MERGE_ADVICE}"
            )
        tensor = tensor.transposed() if name == "token_embd.weight.lora_a" else tensor  # it has a row for each token
        halves.setdefault(match["module"], {})[match["half"].lower()] = tensor
    for module, pair in halves.items():
        if len(pair) != 2 or pair["a"].rows != pair["b"].columns or not 0 < pair["a"].rows <= _MAX_RANK:
            raise CheckpointError(f"{path} needs an A and a B of one rank, up to {_MAX_RANK}, for {module!r:.120}")
    if not halves:
        raise CheckpointError(f"{path} has no LoRA weights; export it again")
    return {module: (pair["a"], pair["b"]) for module, pair in halves.items()}
