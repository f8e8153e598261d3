"""Attaches the low-rank updates of LoRA adapters to a model's linears."""

import re
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

from shoal._errors import CheckpointError
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.lora import MERGE_ADVICE, LoraFile, LowRank
from shoal.checkpoints.tensor import Tensor, row_origin
from shoal.models.parts import Attention, Experts, GatedDelta, Heads, Linear
from shoal.models.spec import Layer, Model, Sample

# GGUF's names for PEFT's modules. Only those whose rows and columns are in the same order in both formats are listed.
_IN_GGUF = {
    **{f"mlp.{role}_proj": f"ffn_{role}" for role in ("gate", "up", "down")},
    **{f"mlp.shared_expert{s}.{role}_proj": f"ffn_{role}_shexp" for role in ("gate", "up", "down") for s in ("", "s")},
    "mlp.gate_up_proj": "ffn_up",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
}
_GATED_ATTENTION_IN_GGUF = {f"self_attn.{role}_proj": f"attn_{role}" for role in "qkv"}
_GATED_DELTA_IN_GGUF = {
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.out_proj": "ssm_out",
}
# Wrappers, and versions of transformers, put the language model under different prefixes.
_PREFIX = re.compile(r"^((model|language_model|text_model|backbone)\.)+")


def with_adapters(model: Model, checkpoint: Checkpoint, files: Mapping[str, LoraFile]) -> Model:
    """Attach adapters to a model that was built from `checkpoint`. An adapter is applied whole, or refused."""
    if not files:
        return model
    if not isinstance(model.spec.readout, Sample):
        raise CheckpointError(f"Shoal applies adapters only to models that write text; {MERGE_ADVICE}")
    matchers = [_Matcher(checkpoint, file) for file in files.values()]

    def adapted(linear: Linear, updates: list[LowRank | None]) -> Linear:
        return replace(linear, updates=tuple(updates)) if any(updates) else linear

    def adapted_layer(index: int, layer: Layer) -> Any:
        return _with_linears(
            layer, lambda linear: adapted(linear, [m.in_layer(linear, layer, index) for m in matchers])
        )

    layers = tuple(adapted_layer(index, layer) for index, layer in enumerate(model.layers))
    head = model.head
    if isinstance(head, Linear):
        head = adapted(head, [matcher.in_head(head) for matcher in matchers])
    for matcher in matchers:
        matcher.finish()
    return replace(model, layers=layers, head=head, adapters=tuple(files))


def _with_linears(part: Any, change: Callable[[Linear], Linear]) -> Any:
    """A part of a model with each linear changed, except those of routed experts."""
    if isinstance(part, Linear):
        return change(part)
    if isinstance(part, tuple):
        return tuple(_with_linears(item, change) for item in part)
    if not is_dataclass(part) or isinstance(part, (Tensor, Heads, type)):
        return part
    names = [each.name for each in fields(part) if not (isinstance(part, Experts) and each.name == "experts")]
    return replace(part, **{name: _with_linears(getattr(part, name), change) for name in names})


class _Matcher:
    """Finds one adapter's update for each linear, and refuses the adapter if any update is left over."""

    def __init__(self, checkpoint: Checkpoint, file: LoraFile) -> None:
        self._path, self._base = file.path, checkpoint.path
        architecture = checkpoint.metadata.get("general.architecture") if checkpoint.kind == "gguf" else None
        if file.architecture and not architecture:
            raise CheckpointError(f"{file.path} is a GGUF adapter; use a GGUF file of the model, or the PEFT folder")
        if file.architecture not in (None, architecture):
            raise self._another_model(f"the adapter is for {file.architecture!r:.40}, and the model is {architecture}")
        self._is_peft_on_gguf = file.architecture != architecture
        self._stored = {
            tensor: _without_prefix(name.removesuffix(".weight")) for name, tensor in checkpoint.tensors.items()
        }
        self._modules = {_without_prefix(name): update for name, update in file.modules.items()}
        self._used: set[str] = set()

    def in_head(self, linear: Linear) -> LowRank | None:
        return self._take("lm_head", linear.weight) or self._take("output", linear.weight)

    def in_layer(self, linear: Linear, layer: Layer, index: int) -> LowRank | None:
        stored, rows = row_origin(linear.weight, self._stored)
        name, mixer = self._stored.get(stored, ""), layer.mixer
        if not self._is_peft_on_gguf:
            return self._take(name, stored, rows)
        names = _IN_GGUF
        if isinstance(mixer, Attention) and mixer.gate:
            names = names | _GATED_ATTENTION_IN_GGUF
        elif isinstance(mixer, Attention):  # its built Q, K and V are in transformers' order, whatever the file's
            for role, own in zip("qkv", (mixer.query, mixer.key, mixer.value), strict=True):
                if own is linear and (update := self._take(f"layers.{index}.self_attn.{role}_proj", linear.weight)):
                    return update
        elif (
            isinstance(mixer, GatedDelta) and mixer.scan.key_heads == mixer.scan.value_heads
        ):  # so the heads aren't tiled
            names = names | _GATED_DELTA_IN_GGUF
        modules = (f"layers.{index}.{module}" for module, own in names.items() if name == f"blk.{index}.{own}")
        return next(filter(None, (self._take(module, stored, rows) for module in modules)), None)

    def finish(self) -> None:
        for name, update in self._modules.items():
            # Training on text alone leaves a vision tower's updates at zero.
            if name in self._used or not update.b.dense().any():
                continue
            if re.search(r"\.experts\.|vision|visual", name):
                raise CheckpointError(
                    f"{self._path} adapts {name!r:.120}, in an expert or a vision tower; {MERGE_ADVICE}"
                )
            or_convert = ", or must be converted with convert_lora_to_gguf.py" if self._is_peft_on_gguf else ""
            raise CheckpointError(
                f"{self._path} adapts {name!r:.120}, for which Shoal finds no linear layer in {self._base}; "
                f"it was made for another model{or_convert}"
            )

    def _take(self, name: str, weight: Tensor, rows: list[int] | None = None) -> LowRank | None:
        """The update for a module, if the adapter has one. `rows` are those of `weight` that the linear has."""
        if not (update := self._modules.get(name)):
            return None
        if (shape := (update.b.rows, update.a.columns)) != weight.shape:
            raise self._another_model(f"its {name} has the shape {shape}, and the model's {weight.shape}")
        self._used.add(name)
        return update if rows is None else replace(update, b=update.b.take_rows(rows))

    def _another_model(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{self._path} was made for another model than {self._base}: {reason}; use its own base")


def _without_prefix(name: str) -> str:
    return _PREFIX.sub("", name)
