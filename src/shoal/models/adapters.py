"""Attaches LoRA adapters to a model: low-rank updates, and the modules that they replace whole."""

import re
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

from shoal._errors import CheckpointError
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.lora import MERGE_ADVICE, LoraFile, LowRank
from shoal.checkpoints.tensor import DerivedTensor, HeldTensor, Tensor, difference, identity, row_origin
from shoal.models.parts import Attention, Experts, GatedDelta, Heads, Linear, Norm
from shoal.models.spec import Layer, Model, Sample, parts_in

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
_LAYER_NORMS = ("mixer_norm", "after_mixer", "mlp_norm", "after_mlp")
# Wrappers, and versions of transformers, put the language model under different prefixes.
_PREFIX = re.compile(r"^((model|language_model|text_model|backbone)\.)+")


def with_adapters(model: Model, checkpoint: Checkpoint, files: Mapping[str, LoraFile]) -> Model:
    """Attach adapters to a model that was built from `checkpoint`."""
    for slot, (name, file) in enumerate(files.items()):
        model = with_adapter(model, checkpoint, slot, name, file)
    return model


def with_adapter(model: Model, checkpoint: Checkpoint, slot: int, name: str, file: LoraFile | None) -> Model:
    """Put an adapter at an index of `Model.adapters`, or with no file empty that. It is applied whole, or refused."""
    if not isinstance(model.spec.readout, Sample):
        raise CheckpointError(f"Shoal applies adapters only to models that write text; {MERGE_ADVICE}")
    matcher = _Matcher(checkpoint, file or LoraFile(checkpoint.path, None, {}))
    count = max(len(model.adapters), slot + 1)

    def placed(others: tuple[Any, ...], own: Any) -> tuple[Any, ...]:
        values = [*others, *[None] * (count - len(others))]
        values[slot] = own
        return tuple(values) if any(values) else ()

    def adapted(linear: Linear, update: LowRank | None) -> Linear:
        return replace(linear, updates=placed(linear.updates, update))

    def adapted_norm(norm: Norm | None) -> Norm | None:
        return norm and replace(norm, updates=placed(norm.updates, matcher.in_norm(norm)))

    def adapted_layer(index: int, layer: Layer) -> Any:
        norms = {each: adapted_norm(getattr(layer, each)) for each in _LAYER_NORMS}
        own = _with_linears(layer, lambda linear: adapted(linear, matcher.in_layer(linear, layer, index)))
        return replace(own, **norms)

    assert isinstance(model.embedding, Tensor)
    model = replace(
        model,
        embedding_updates=placed(model.embedding_updates, matcher.in_embedding(model.embedding)),
        layers=tuple(adapted_layer(index, layer) for index, layer in enumerate(model.layers)),
        final_norm=adapted_norm(model.final_norm),
        head=adapted(model.head, matcher.in_head(model.head)) if isinstance(model.head, Linear) else model.head,
        adapters=(*model.adapters[:slot], name, *model.adapters[slot + 1 :]),
    )
    matcher.finish()
    return model


def linear_updates(model: Model) -> dict[Tensor, tuple[LowRank | None, ...]]:
    """The `updates` of each linear that has any, by its weight."""
    linears = parts_in((model.layers, model.head), Linear) if model.adapters else ()
    return {each.weight: each.updates for each in linears if each.updates}


def norm_updates(model: Model) -> dict[Tensor, tuple[Tensor | None, ...]]:
    norms = model.final_norm, *(getattr(layer, name) for layer in model.layers for name in _LAYER_NORMS)
    return {each.weight: each.updates for each in norms if each and each.updates}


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
            tensor: without_prefix(name.removesuffix(".weight")) for name, tensor in checkpoint.tensors.items()
        }
        self._modules = {without_prefix(name): update for name, update in file.modules.items()}
        self._whole = {without_prefix(name.removesuffix(".weight")): each for name, each in file.whole.items()}
        self._used: set[str] = set()

    def in_embedding(self, table: Tensor) -> LowRank | Tensor | None:
        stored = self._stored.get(row_origin(table, self._stored)[0], "")
        for name in (stored, "embed_tokens"):
            if whole := self._take_whole(name, table):
                return difference(whole, table)
            if update := self._modules.get(name):
                self._check_shape(name, (update.a.columns, update.b.rows), table)
                return update
        return None

    def in_norm(self, norm: Norm) -> Tensor | None:
        """The weight as the family computes it from the stored one, which for Gemma adds 1."""
        stored = norm.weight
        while stored not in self._stored and isinstance(stored, DerivedTensor) and len(stored.sources) == 1:
            (stored,) = stored.sources
        whole = None if norm.bias else self._take_whole(self._stored.get(stored, ""), stored)
        return whole and _made_from(norm.weight, stored, whole)

    def in_head(self, linear: Linear) -> LowRank | None:
        return self._take("lm_head", linear) or self._take("output", linear)

    def in_layer(self, linear: Linear, layer: Layer, index: int) -> LowRank | None:
        stored, rows = row_origin(linear.weight, self._stored)
        name, mixer = self._stored.get(stored, ""), layer.mixer
        if not self._is_peft_on_gguf:
            return self._take(name, linear, stored, rows)
        names = _IN_GGUF
        if isinstance(mixer, Attention) and mixer.gate:
            names = names | _GATED_ATTENTION_IN_GGUF
        elif isinstance(mixer, Attention):  # its built Q, K and V are in transformers' order, whatever the file's
            for role, own in zip("qkv", (mixer.query, mixer.key, mixer.value), strict=True):
                if own is linear and (update := self._take(f"layers.{index}.self_attn.{role}_proj", linear)):
                    return update
        elif (
            isinstance(mixer, GatedDelta) and mixer.scan.key_heads == mixer.scan.value_heads
        ):  # so the heads aren't tiled
            names = names | _GATED_DELTA_IN_GGUF
        modules = (f"layers.{index}.{module}" for module, own in names.items() if name == f"blk.{index}.{own}")
        return next(filter(None, (self._take(module, linear, stored, rows) for module in modules)), None)

    def finish(self) -> None:
        if unused := [name for name in self._whole if name not in self._used]:
            raise CheckpointError(
                f"{self._path} replaces {unused[0]!r:.120}, and Shoal can replace only embeddings, linear layers' "
                f"weights and the RMS norms between layers; {MERGE_ADVICE}"
            )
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

    def _take(
        self, name: str, linear: Linear, stored: Tensor | None = None, rows: list[int] | None = None
    ) -> LowRank | None:
        """The update for a module, if the adapter has one. `rows` are those of `stored` that the linear has."""
        weight = stored or linear.weight
        if whole := self._take_whole(name, weight):
            own = whole if rows is None else whole.take_rows(rows)
            return LowRank(identity(weight.columns), difference(own, linear.weight), 1.0)
        if not (update := self._modules.get(name)):
            return None
        self._check_shape(name, (update.b.rows, update.a.columns), weight)
        return update if rows is None else replace(update, b=update.b.take_rows(rows))

    def _take_whole(self, name: str, weight: Tensor) -> Tensor | None:
        if whole := self._whole.get(name):
            self._check_shape(name, whole.shape, weight)
        return whole

    def _check_shape(self, name: str, shape: tuple[int, ...], weight: Tensor) -> None:
        if shape != weight.shape:
            raise self._another_model(f"its {name} has the shape {shape}, and the model's {weight.shape}")
        self._used.add(name)

    def _another_model(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{self._path} was made for another model than {self._base}: {reason}; use its own base")


def _made_from(tensor: Tensor, stored: Tensor, other: Tensor) -> Tensor:
    """A tensor that derives from `stored` alone, as it would from another."""
    if tensor is stored:
        return other
    assert isinstance(tensor, DerivedTensor)
    source = _made_from(tensor.sources[0], stored, other)
    return source if isinstance(tensor, HeldTensor) else replace(tensor, sources=(source,))


def without_prefix(name: str) -> str:
    return _PREFIX.sub("", name)
