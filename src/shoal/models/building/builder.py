"""Reads a language model's tensors, from safetensors or GGUF, under the names that each gives them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.tensor import Tensor
from shoal.models.building.gguf_config import plain_gguf_config
from shoal.models.building.metadata import CheckpointConfig, TensorLoader
from shoal.models.building.rope import read_rope
from shoal.models.parts import DenseAndExperts, FeedForward, Linear, Mixer, Mlp, Norm, Rope
from shoal.models.spec import Layer, Model, ModelSpec, MtpInput

Name = str | tuple[str, str]  # in safetensors and in GGUF


def plus_one(weight: Floats) -> Floats:
    return weight + 1


class ModelBuilder:
    def __init__(
        self, architecture: str, config: CheckpointConfig, tensors: TensorLoader, ctx_size: int | None
    ) -> None:
        self.config, self.tensors, self.is_gguf = config, tensors, tensors.is_gguf
        self.width, self.vocabulary = config.count("hidden_size"), config.count("vocab_size")
        self.norm_offset = False  # a family sets this if its safetensors hold each norm's weight less 1
        self.architecture, self._ctx_size = architecture, ctx_size
        self._context = config.count("max_position_embeddings")
        self._ropes: dict[tuple[str, int], Rope] = {}
        # A multimodal checkpoint keeps its language model under one of several prefixes.
        self.root = Scope(self, "" if self.is_gguf else tensors.prefix("embed_tokens.weight", "model."))

    def rope(self, size: int, layer_type: str = "full_attention") -> Rope:
        """For heads of a size. That of full attention also decides the model's context."""
        if (layer_type, size) not in self._ropes:
            trained = self.config.count("max_position_embeddings")
            self._ropes[layer_type, size], context = read_rope(
                self.rope_config(layer_type), size, trained, self._ctx_size
            )
            self._context = context if layer_type == "full_attention" else self._context
        return self._ropes[layer_type, size]

    def rope_config(self, layer_type: str = "full_attention") -> CheckpointConfig:
        """transformers' rope parameters, wherever the versions of config.json keep them."""
        config, shared = self.config, ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
        values, parameters = {key: config.get(key) for key in shared}, config.section("rope_parameters")
        if not (config.get("rope_parameters") or config.get("rope_scaling")):
            parameters = config.section("default_rope_parameters")  # among a family's defaults
        if layer_type == "sliding_attention" and (base := config.get("rope_local_base_freq")):
            return config.merged(values | {"rope_theta": base}, parameters.section(layer_type))
        own = parameters.section(layer_type) if parameters.get(layer_type) else parameters
        return config.merged(values, own, config.section("rope_scaling"))

    def layer_type(self, index: int, default: str, *others: str) -> str:
        """A layer's entry in layer_types, which must be one of those given, or the default if there is no such list."""
        types, allowed = self.config.items("layer_types"), dict.fromkeys([default, *others])
        if types and (len(types) != self.config.count("num_hidden_layers") or types[index] not in list(allowed)):
            raise self.config.invalid("layer_types", f"{' or '.join(sorted(allowed))} for each layer")
        return str(types[index]) if types else default

    def model(
        self,
        layer: Callable[["Scope"], Layer],
        *,
        embedding: Name = ("embed_tokens", "token_embd"),
        final_norm: Name = ("norm", "output_norm"),
        **spec: Any,
    ) -> Model:
        """The embedding, `layer` for each layer, the final norm and the head. `spec` sets fields of `ModelSpec`."""
        table = self.root.weight(embedding, self.vocabulary, self.width)
        prefix = self.root.name(("layers", "blk"))
        layers = tuple(layer(Scope(self, f"{prefix}.{i}.", i)) for i in range(self.config.count("num_hidden_layers")))
        if self.config.get("tie_word_embeddings", False):
            head = Linear(table)
        else:
            name = "output" if self.is_gguf else self.tensors.prefix("lm_head.weight", "") + "lm_head"
            head = self.tensors.linear(name, self.vocabulary, self.width)
        heads = next((each.heads for each in layers if each.heads), None)
        shape: dict[str, Any] = {
            "layers": len(layers),
            "width": self.width,
            "mlp_width": _mlp_width(layers),
            "heads": heads.count if heads else 0,
            "kv_heads": heads.kv_count if heads else 0,
            "vocabulary": self.vocabulary,
            "context": self._context,
        }
        return Model(
            spec=ModelSpec(self.architecture, **(shape | spec)),
            embedding=table,
            layers=layers,
            final_norm=self.root.norm(final_norm),
            head=head,
        )


def _mlp_width(layers: tuple[Layer, ...]) -> int:
    """Of the first dense MLP, or with none of an expert."""
    parts = [each.mlp.dense if isinstance(each.mlp, DenseAndExperts) else each.mlp for each in layers if each.mlp]
    mlps = [each for each in parts if isinstance(each, Mlp)] or [
        each.experts[0] for each in parts if not isinstance(each, Mlp)
    ]
    return mlps[0].up.weight.rows if mlps else 0


@dataclass(frozen=True)
class Scope:
    """The tensors whose names start with a prefix, such as one layer's."""

    builder: ModelBuilder
    prefix: str
    index: int = 0  # of the layer

    @property
    def config(self) -> CheckpointConfig:
        return self.builder.config

    def name(self, name: Name) -> str:
        return self.prefix + (name if isinstance(name, str) else name[self.builder.is_gguf])

    def has(self, name: Name) -> bool:
        """Whether a module's weight is there, and has not been taken."""
        return f"{self.name(name)}.weight" in self.builder.tensors

    def shape(self, name: Name) -> tuple[int, ...] | None:
        """Of a tensor that is there, and has not been taken."""
        return self.builder.tensors.shape(self.name(name))

    def outputs(self, name: Name) -> int:
        """Of a module's weight, or of each in a stack, for a width that configs don't state plainly."""
        shape = self.builder.tensors.shape(f"{self.name(name)}.weight") or ()
        return max(shape[-2], 1) if len(shape) > 1 else 1

    def squeezed(self, name: Name, *shape: int) -> Tensor:
        """A small tensor that may be stored with more or fewer axes of size 1."""
        stored = self.shape(name) or shape
        is_alike = [size for size in stored if size != 1] == [size for size in shape if size != 1]
        return _reshaped(self.tensor(name, *(stored if is_alike else shape)), shape)

    def tensor(self, name: Name, *shape: int) -> Tensor:
        return self.builder.tensors.take(self.name(name), *shape)

    def weight(self, name: Name, *shape: int) -> Tensor:
        return self.builder.tensors.take(f"{self.name(name)}.weight", *shape)

    def linear(self, name: Name, outputs: int, inputs: int | None = None) -> Linear:
        """With its bias, if the checkpoint has one. It has the model's width of inputs unless that is given."""
        return self.builder.tensors.linear(self.name(name), outputs, inputs or self.builder.width)

    def fused(self, name: Name, *outputs: int) -> list[Linear]:
        """Several linears from one tensor that has the rows of each in turn."""
        whole = self.linear(name, sum(outputs))
        ends = accumulate(outputs)
        return [linear_rows(whole, range(end - count, end)) for end, count in zip(ends, outputs, strict=True)]

    def norm(self, name: Name, size: int | None = None, *, group: int | None = None, offset: bool = True) -> Norm:
        """Without `offset`, this norm is an exception to the builder's `norm_offset`."""
        size = size or self.builder.width
        by_group = (size // group, group) if group else None  # as GGUF may store it
        is_by_group = by_group == self.builder.tensors.shape(f"{self.name(name)}.weight")
        weight = _reshaped(self.weight(name, *(by_group if by_group and is_by_group else (size,))), (size,))
        offset = offset and self.builder.norm_offset and not self.builder.is_gguf
        return Norm(weight.computed(plus_one) if offset else weight, self.config.number("rms_norm_eps"), group=group)


def _reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return tensor if tensor.shape == shape else tensor.computed(np.ravel, shape=shape)


def linear_rows(linear: Linear, rows: Sequence[int]) -> Linear:
    """A linear with only these outputs, in this order."""
    bias = linear.bias and linear.bias.computed(partial(take_values, rows), shape=(len(rows),))
    if isinstance(rows, range):
        return Linear(linear.weight.row_slice(rows.start, len(rows), rows.step), bias)
    return Linear(linear.weight.take_rows(rows), bias)


def take_values(indices: Sequence[int], vector: Floats) -> Floats:
    return vector[list(indices)]


MIXER_NORM = "input_layernorm", "attn_norm"


def pre_norm_layer(layer: Scope, mixer: Mixer, mlp: FeedForward) -> Layer:
    """A norm before each branch, as in Llama."""
    mlp_norm = layer.norm(("post_attention_layernorm", "ffn_norm"))
    return Layer(mixer_norm=layer.norm(MIXER_NORM), mixer=mixer, mlp_norm=mlp_norm, mlp=mlp)


def sandwich_layer(layer: Scope, mixer: Mixer, mlp: FeedForward) -> Layer:
    """A norm before and after each branch, as in Gemma."""
    return Layer(
        mixer_norm=layer.norm(MIXER_NORM),
        mixer=mixer,
        after_mixer=layer.norm(("post_attention_layernorm", "post_attention_norm")),
        mlp_norm=layer.norm(("pre_feedforward_layernorm", "ffn_norm")),
        mlp=mlp,
        after_mlp=layer.norm(("post_feedforward_layernorm", "post_ffw_norm")),
    )


class MtpNames(NamedTuple):
    """In safetensors. The defaults are DeepSeek's."""

    embedding_norm: str = "enorm"
    hidden_norm: str = "hnorm"
    projection: str = "eh_proj"
    final_norm: str = "shared_head.norm"


_IN_GGUF = MtpNames("nextn.enorm", "nextn.hnorm", "nextn.eh_proj", "nextn.shared_head_norm")


def read_mtp(target: Model, scope: Scope, names: MtpNames, layers: Callable[[], Sequence[Layer]]) -> Model | None:
    """None if the checkpoint has no head. `layers` is called only if it has one."""
    names, width = _IN_GGUF if scope.builder.is_gguf else names, target.spec.width
    if not scope.has(names.projection):
        return None
    own = tuple(layers())
    return Model(
        spec=replace(target.spec, layers=len(own)),
        embedding=target.embedding,
        mtp_input=MtpInput(
            embedding_norm=scope.norm(names.embedding_norm),
            hidden_norm=scope.norm(names.hidden_norm),
            projection=scope.linear(names.projection, width, 2 * width),
        ),
        layers=own,
        final_norm=scope.norm(names.final_norm) if scope.has(names.final_norm) else target.final_norm,
        head=target.head,
    )


@dataclass(frozen=True)
class Family:
    build: Callable[[ModelBuilder], Model]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for what a config.json leaves out
    gguf: str | None = None  # its general.architecture, if it has one of its own
    # A GGUF file's metadata under transformers' names, so that `build` serves both.
    gguf_config: Callable[[CheckpointConfig, TensorLoader], Mapping[str, Any]] = plain_gguf_config
    wrappers: tuple[str, ...] = ()  # the model_type of multimodal checkpoints whose text model is of this family
    unused: tuple[str, ...] = ()  # prefixes of tensors that generating text doesn't need, such as a vision tower's
    # Settings that its config.json spells in its own way, under the keys that `ModelBuilder` reads.
    usual_keys: Callable[[CheckpointConfig], Mapping[str, Any]] = lambda config: {}
    gguf_aliases: tuple[str, ...] = ()  # further architectures that its GGUF files may have
    # Reads any multi-token prediction head of the model that `build` gave. The builder has the skipped tensors again.
    mtp: Callable[[ModelBuilder, Model], Model | None] = lambda builder, model: None
