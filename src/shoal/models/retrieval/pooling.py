"""How a checkpoint says that its rows become an embedding: sentence-transformers' modules, or GGUF's pooling type."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from gguf import PoolingType

from shoal._errors import CheckpointError
from shoal.checkpoints.checkpoint import Checkpoint, read_json, read_json_list
from shoal.checkpoints.safetensors_folder import open_folder
from shoal.models.metadata import Config, TensorLoader
from shoal.models.readouts import Dense, DenseHead, Pool, PoolingMode
from shoal.models.spec import Model

_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "lasttoken": "lasttoken"}
_GGUF_MODES: dict[int, PoolingMode] = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "lasttoken"}
_TANH, _IDENTITY = "torch.nn.modules.activation.Tanh", "torch.nn.modules.linear.Identity"


def gguf_keys(checkpoint: Checkpoint) -> Config:
    return Config(checkpoint.path, checkpoint.metadata, f"{checkpoint.metadata.get('general.architecture')}.")


def names_pooling(checkpoint: Checkpoint) -> bool:
    if checkpoint.kind == "gguf":
        return gguf_keys(checkpoint).get("pooling_type") in list(_GGUF_MODES)
    return "Pooling" in _kinds(_modules(checkpoint.path))


def trained_length(checkpoint: Checkpoint, positions: int) -> int:
    """The tokens that sentence-transformers would read of a text, given so many positions."""
    if checkpoint.kind == "gguf":
        return positions
    longest = read_json(checkpoint.path / "tokenizer_config.json", required=False).get("model_max_length")
    longest = longest if type(longest) is int and 0 < longest < positions else positions
    return min(positions, _settings(checkpoint.path, "sentence_bert_config").count("max_seq_length", longest))


def as_embedder(model: Model, checkpoint: Checkpoint, tensors: TensorLoader) -> Model:
    """With the checkpoint's pooling and dense layers. One that names none is pooled by its mean."""
    width = model.spec.width
    pool, layers = (
        _from_gguf(checkpoint, tensors, width) if checkpoint.kind == "gguf" else _from_folder(checkpoint.path, width)
    )
    if model.spec.causal and pool.mode != "lasttoken":
        raise CheckpointError(
            f"{checkpoint.path} is a decoder with {pool.mode} pooling, and Shoal pools a decoder only by its last token"
        )
    head = DenseHead(tuple(layers)) if layers or model.spec.causal else None
    pool = replace(pool, dimensions=layers[-1].linear.weight.rows if layers else width, has_head=head is not None)
    return replace(model, spec=replace(model.spec, readout=pool), head=head)


def _from_gguf(checkpoint: Checkpoint, tensors: TensorLoader, width: int) -> tuple[Pool, list[Dense]]:
    """The file doesn't say whether to normalise, and llama.cpp's server always does."""
    kind = gguf_keys(checkpoint).require("pooling_type", *map(int, (PoolingType.NONE, *_GGUF_MODES)))
    layers = []
    for name in ("dense_2", "dense_3"):
        if shape := tensors.shape(f"{name}.weight"):
            layers.append(Dense(tensors.linear(name, shape[0], width)))
            width = shape[0]
    return Pool(mode=_GGUF_MODES.get(kind, "mean"), dimensions=width, normalised=True), layers


def _from_folder(folder: Path, width: int) -> tuple[Pool, list[Dense]]:
    if not (modules := _modules(folder)):
        return Pool(mode="mean", dimensions=width, normalised=False), []
    kinds = _kinds(modules)
    dense, normalised = kinds.count("Dense"), kinds[-1] == "Normalize"
    if kinds != ["Transformer", "Pooling", *["Dense"] * dense, *["Normalize"] * normalised]:
        raise CheckpointError(
            f"{folder} has the modules {', '.join(kinds)!r:.120}; Shoal runs Transformer, Pooling, Dense and "
            "Normalize, in that order"
        )
    layers = []
    for module in modules[2 : 2 + dense]:
        layers.append(_dense(_module_folder(folder, module), width))
        width = layers[-1].linear.weight.rows
    stored = read_json(_module_folder(folder, modules[1]) / "config.json")
    flags = [key.removeprefix("pooling_mode_") for key, on in stored.items() if key.startswith("pooling_mode_") and on]
    mode = stored.get("pooling_mode") or "+".join(_MODES.get(flag, flag) for flag in flags)
    prompts, default = _prompts(folder)
    if any(prompts.values()):
        Config(folder, stored).require("include_prompt", True)
    pool = Pool(
        mode=Config(folder, {"pooling_mode": mode}).require("pooling_mode", *_MODES.values()),
        dimensions=width,
        normalised=normalised,
        lower_case=bool(_settings(folder, "sentence_bert_config").get("do_lower_case")),
        prompts=tuple(prompts.items()),
        default_prompt=default,
    )
    return pool, layers


def _dense(folder: Path, width: int) -> Dense:
    checkpoint = open_folder(folder)
    config, tensors = Config(folder, checkpoint.metadata), TensorLoader(checkpoint)
    config.require("use_residual", False)
    config.require("module_input_name", "sentence_embedding")
    linear = tensors.linear("linear", config.count("out_features"), width)
    tensors.finish()
    return Dense(linear, tanh=config.require("activation_function", _TANH, _IDENTITY) == _TANH)


def _prompts(folder: Path) -> tuple[dict[str, str], str]:
    """By name, and the default's text."""
    config = _settings(folder, "config_sentence_transformers")
    stored = config.section("prompts")
    prompts = {name: stored.get(name, "") for name in stored.names()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise config.invalid("prompts", "a text for each name")
    return prompts, prompts.get(config.require("default_prompt_name", None, *prompts), "")


def _settings(folder: Path, name: str) -> Config:
    return Config(folder, read_json(folder / f"{name}.json", required=False))


def _modules(folder: Path) -> list[dict[str, Any]]:
    return read_json_list(folder / "modules.json") if (folder / "modules.json").is_file() else []


def _kinds(modules: list[dict[str, Any]]) -> list[str]:
    return [str(module.get("type")).rpartition(".")[2] for module in modules]


def _module_folder(folder: Path, module: dict[str, Any]) -> Path:
    name = module.get("path")
    if not isinstance(name, str) or name in ("", "..") or Path(name).name != name:
        raise Config(folder / "modules.json", module).invalid("path", "the name of a folder beside it")
    return folder / name
