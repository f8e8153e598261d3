"""Gemma 4's vision tower: Gemma's layers with 2-D RoPE, clipped linears in E2B and E4B, and average pooling."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.tensor import Tensor, constant
from shoal.models.building.builder import linear_rows, take_values
from shoal.models.building.metadata import CheckpointConfig
from shoal.models.parts import Attention, Bounds, Heads, Linear, Mlp, Norm
from shoal.models.spec import AxisPositions, Layer, Merger, Model, PictureSpec
from shoal.models.vision.reading import (
    ACROSS,
    DOWN,
    GridVisionTower,
    Mmproj,
    Names,
    Vision,
    VisionReader,
    colours_first,
)

_TOKEN_BUDGETS = 280, 70, 140, 560, 1120  # the tokens per picture that it was trained with, the default first


def _build(reader: VisionReader) -> Vision:
    config, width = reader.config, reader.width
    heads = reader.heads(config.count("head_dim"), (ACROSS, DOWN), theta=100.0)
    pictures = _pictures(reader)
    size, needed = config.count("position_embedding_size"), pictures.max_rows * pictures.merge
    if size < needed:
        raise config.invalid("position_embedding_size", f"at least {needed}")
    table = reader.tensor(("patch_embedder.position_embedding_table", "v.position_embd.weight"), 2, size, width)
    model = Model(
        spec=reader.spec(pictures.max_rows * pictures.merge**2),
        embedding=Linear(_kernel(reader)),
        patch_positions=AxisPositions(table.row_slice(0, needed), table.row_slice(size, needed)),
        layers=reader.layers("encoder.layers", partial(_layer, heads)),
        merger=_merger(reader),
        head=reader.linear(("embedding_projection", "mm.input_projection"), reader.text.width),
    )
    return model, pictures


def _pictures(reader: VisionReader) -> PictureSpec:
    config = reader.config
    spec = reader.pictures(
        "fill",
        config.count("pooling_kernel_size"),
        config.require("max_soft_tokens", *_TOKEN_BUDGETS),
        low_detail_rows=min(_TOKEN_BUDGETS),
        merging="mean",
        opening="<|image>",
        closing="<image|>",
        lookup_token=config.count("pad_token_id", 0, least=0),
    )
    # transformers' vision tower maps each value from [0, 1] to [-1, 1]. That is folded into the normalisation here.
    mean = tuple(mean + deviation / 2 for mean, deviation in zip(spec.mean, spec.deviation, strict=True))
    return replace(spec, mean=mean, deviation=tuple(each / 2 for each in spec.deviation))


def _kernel(reader: VisionReader) -> Tensor:
    patch = reader.config.count("patch_size")
    names, shape = ("patch_embedder.input_proj.weight", "v.patch_embd.weight"), (reader.width, 3 * patch**2)
    if reader.tensors.is_gguf:
        return reader.patch_kernel(names).computed(np.ravel, shape=shape)
    return reader.tensor(names, *shape).computed(by_colour)


def by_colour(kernel: Floats) -> Floats:
    return colours_first(kernel.reshape(len(kernel), -1, 3))


def _merger(reader: VisionReader) -> Merger:
    """transformers first multiplies by sqrt(width), which overflows float16. Here the bias and epsilon are divided."""
    width, standardisation = reader.width, None
    if reader.config.get("standardize"):
        bias, scale = (reader.tensor((name, f"v.{name}"), width) for name in ("std_bias", "std_scale"))
        standardisation = bias.computed(np.divide, constant(math.sqrt(width), width)), scale
    norm = Norm(constant(1, width), reader.config.number("rms_norm_eps") / width)
    return Merger(standardisation=standardisation, norm=norm)


def _layer(heads: Heads, layer: VisionReader) -> Layer:
    config, width, size = layer.config, layer.width, heads.size
    inner, epsilon = config.count("intermediate_size"), config.number("rms_norm_eps")
    # Each half of a head rotates on its own. With the middle quarters swapped, the whole is one `Rope`.
    order = np.arange(size).reshape(2, 2, -1).swapaxes(0, 1).ravel().tolist()

    def rotated(name: str, count: int) -> tuple[Linear, Norm]:
        linear = _linear(layer, (f"self_attn.{name}_proj", f"attn_{name}"), count * size, width)
        norm = layer.rms_norm((f"self_attn.{name}_norm", f"attn_{name}_norm"), epsilon, size)
        reordered = linear_rows(linear, [head * size + row for head in range(count) for row in order])
        return replace(reordered, clips=linear.clips), Norm(norm.weight.computed(partial(take_values, order)), epsilon)

    (query, query_norm), (key, key_norm) = rotated("q", heads.count), rotated("k", heads.kv_count)
    value_norm = Norm(constant(1, size), epsilon)
    up, gate = (_linear(layer, (f"mlp.{each}_proj", f"ffn_{each}"), inner, width) for each in ("up", "gate"))
    down = _linear(layer, ("mlp.down_proj", "ffn_down"), width, inner)
    return Layer(
        mixer_norm=layer.rms_norm(("input_layernorm", "ln1"), epsilon),
        mixer=Attention(
            heads=replace(heads, scale=1.0, query_norm=query_norm, key_norm=key_norm, value_norm=value_norm),
            query=query,
            key=key,
            value=_linear(layer, ("self_attn.v_proj", "attn_v"), heads.kv_count * size, width),
            output=_linear(layer, ("self_attn.o_proj", "attn_out"), width, heads.count * size),
        ),
        after_mixer=layer.rms_norm(("post_attention_layernorm", "attn_post_norm"), epsilon),
        mlp_norm=layer.rms_norm(("pre_feedforward_layernorm", "ln2"), epsilon),
        mlp=Mlp(up, down, gate, config.activation("hidden_activation", "gelu_pytorch_tanh")),
        after_mlp=layer.rms_norm(("post_feedforward_layernorm", "ffn_post_norm"), epsilon),
    )


def _linear(layer: VisionReader, names: Names, outputs: int, inputs: int) -> Linear:
    linear = layer.linear((f"{names[0]}.linear", names[1]), outputs, inputs)
    if not layer.config.get("use_clipped_linears"):
        return linear

    def bound(ending: str) -> Tensor:
        name = f"{layer.name(names)}.{ending}"
        return replace(layer.tensors.take(name, *(() if layer.tensors.shape(name) == () else (1,))), shape=(1,))

    before, after = (Bounds(bound(f"{side}_min"), bound(f"{side}_max")) for side in ("input", "output"))
    return replace(linear, clips=(before, after))


def _folder_settings(whole: CheckpointConfig, processor: CheckpointConfig) -> dict[str, Any]:
    return {
        "do_normalize": processor.get("do_normalize", False),
        "image_token_id": whole.get("image_token_id", 258880),
        "pad_token_id": whole.section("text_config").get("pad_token_id"),
    }


def _mmproj_settings(file: Mmproj) -> dict[str, Any]:
    heads, table = file.vision.count("attention.head_count"), file.tensors.shape("v.position_embd.weight") or ()
    return {
        "head_dim": file.vision.count("embedding_length") // heads,
        "num_key_value_heads": heads,
        "position_embedding_size": table[1] if len(table) == 3 else None,
        "pooling_kernel_size": file.vision.get("projector.scale_factor", 3),
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in file.tensors,
        "standardize": "v.std_bias" in file.tensors,
        "do_normalize": False,
        "image_token_id": file.token("<|image|>"),
        "pad_token_id": file.model.metadata.get("tokenizer.ggml.padding_token_id"),
    }


VISION_TOWER = GridVisionTower(
    build=_build,
    model_types=("gemma4",),
    prefixes={"vision_tower.": "", "embed_vision.": ""},
    defaults={
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 16,
        "num_attention_heads": 12,
        "num_key_value_heads": 12,
        "head_dim": 64,
        "rms_norm_eps": 1e-6,
        "patch_size": 16,
        "pooling_kernel_size": 3,
        "position_embedding_size": 10240,
    },
    folder_settings=_folder_settings,
    projector_type="gemma4v",
    architectures=("gemma4",),
    mmproj_settings=_mmproj_settings,
)
