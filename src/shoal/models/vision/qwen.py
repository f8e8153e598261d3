"""Qwen's vision towers, which have 2-D RoPE, and an MLP over merged patches.

Qwen2.5-VL's has Llama's layers, most of them with windows. Those since Qwen3-VL have SigLIP's.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.tensor import Tensor
from shoal.models.building.builder import linear_rows
from shoal.models.building.metadata import CheckpointConfig
from shoal.models.parts import Attention, Linear, Mlp
from shoal.models.spec import Layer, Model, PictureSpec, ResizedPositions, SideHead, Windows
from shoal.models.vision.reading import ACROSS, DOWN, MAX_ROWS, GridVisionTower, Mmproj, Names, Vision, VisionReader

_EPSILON = 1e-6


def _attention(layer: VisionReader) -> Attention:
    config, width = layer.config, layer.width
    heads = layer.heads(width // config.count("num_attention_heads"), (DOWN, ACROSS), theta=1e4)
    config.check_heads(heads.count, heads.count, heads.size, width)
    if layer.shape(("attn.qkv", "attn_qkv")):
        fused = layer.linear(("attn.qkv", "attn_qkv"), 3 * width)
        query, key, value = (linear_rows(fused, range(first, first + width)) for first in (0, width, 2 * width))
    else:
        query, key, value = (layer.linear(("attn.qkv", f"attn_{each}"), width) for each in "qkv")
    return Attention(
        heads=heads, query=query, key=key, value=value, output=layer.linear(("attn.proj", "attn_out"), width)
    )


def _pictures(reader: VisionReader) -> PictureSpec:
    config, merge = reader.config, reader.config.count("spatial_merge_size")
    tile_pixels = (config.count("patch_size") * merge) ** 2
    max_rows = max(1, min(config.count("max_pixels") // tile_pixels, MAX_ROWS))
    min_rows = config.count("min_pixels") / tile_pixels
    return reader.pictures("round", merge, max_rows, min_rows=min_rows, grid_positions=True)


def _merger(reader: VisionReader, up: Names, down: Names) -> Mlp:
    merged = reader.width * reader.config.count("spatial_merge_size") ** 2
    return Mlp(reader.linear(up, merged, merged), reader.linear(down, reader.text.width, merged), None, "gelu")


def _qwen3(reader: VisionReader) -> Vision:
    config, width, inner = reader.config, reader.width, reader.config.count("intermediate_size")

    def read_layer(layer: VisionReader) -> Layer:
        up = layer.linear(("mlp.linear_fc1", "ffn_up"), inner)
        down = layer.linear(("mlp.linear_fc2", "ffn_down"), width, inner)
        return Layer(
            mixer_norm=layer.layer_norm(("norm1", "ln1"), _EPSILON),
            mixer=_attention(layer),
            mlp_norm=layer.layer_norm(("norm2", "ln2"), _EPSILON),
            mlp=Mlp(up, down, None, config.activation("hidden_act", "gelu_pytorch_tanh")),
        )

    pictures, positions = _pictures(reader), config.count("num_position_embeddings")
    if math.isqrt(positions) ** 2 != positions:
        raise config.invalid("num_position_embeddings", "a square number")
    model = Model(
        spec=reader.spec(pictures.max_rows * pictures.merge**2),
        embedding=Linear(_kernel(reader), reader.tensor(("patch_embed.proj.bias", "v.patch_embd.bias"), width)),
        patch_positions=ResizedPositions(
            reader.tensor(("pos_embed.weight", "v.position_embd.weight"), positions, width)
        ),
        layers=reader.layers("blocks", read_layer),
        side_heads=_side_heads(reader),
        final_norm=reader.layer_norm(("merger.norm", "v.post_ln"), _EPSILON),
        head=_merger(reader, ("merger.linear_fc1", "mm.0"), ("merger.linear_fc2", "mm.2")),
    )
    return model, pictures


def _side_heads(reader: VisionReader) -> tuple[SideHead, ...]:
    """Qwen3-VL's DeepStack."""
    config, key, heads = reader.config, "deepstack_visual_indexes", list[SideHead]()
    if (layers := config.items(key)) != [
        each for each in range(config.count("num_hidden_layers") - 1) if each in layers
    ]:
        raise config.invalid(key, "a rising list of the layers before the last")
    for index, layer in enumerate(layers):
        own = replace(reader, prefix=reader.name((f"deepstack_merger_list.{index}.", f"v.deepstack.{layer}.")))
        mlp = _merger(own, ("linear_fc1", "fc1"), ("linear_fc2", "fc2"))
        heads.append(SideHead(layer, own.tensors.layer_norm(f"{own.prefix}norm", mlp.up.weight.rows, _EPSILON), mlp))
    return tuple(heads)


def _qwen2_5(reader: VisionReader) -> Vision:
    config, width = reader.config, reader.width

    def read_layer(layer: VisionReader) -> Layer:
        # The first mmproj files have the wrong inner width in their keys, and each other's names for up and down.
        gate, up, down = ((f"mlp.{each}_proj", f"ffn_{each}") for each in ("gate", "up", "down"))
        inner = (layer.shape(gate) or (1,))[0]
        up, down = (down, up) if layer.shape(down) == (inner, width) != (width, inner) else (up, down)
        linears = layer.linear(up, inner), layer.linear(down, width, inner), layer.linear(gate, inner)
        return Layer(
            mixer_norm=layer.rms_norm(("norm1", "ln1"), _EPSILON),
            mixer=_attention(layer),
            mlp_norm=layer.rms_norm(("norm2", "ln2"), _EPSILON),
            mlp=Mlp(*linears, config.activation("hidden_act")),
        )

    pictures, layers = _pictures(reader), reader.layers("blocks", read_layer)
    side = config.count("window_size", least=pictures.tile) // pictures.tile * pictures.merge
    model = Model(
        spec=reader.spec(pictures.max_rows * pictures.merge**2),
        embedding=Linear(_kernel(reader)),
        layers=layers,
        windows=Windows(side, tuple(i for i in range(len(layers)) if i not in config.items("fullatt_block_indexes"))),
        final_norm=reader.rms_norm(("merger.ln_q", "v.post_ln"), _EPSILON),
        head=_merger(reader, ("merger.mlp.0", "mm.0"), ("merger.mlp.2", "mm.2")),
    )
    return model, pictures


def _kernel(reader: VisionReader) -> Tensor:
    """The patch kernel spans two video frames. A picture fills both, so the two frames' kernels are added."""
    shape = reader.width, 3 * reader.config.count("patch_size") ** 2
    if reader.tensors.is_gguf:
        first, second = (reader.patch_kernel(("", f"v.patch_embd.weight{ending}")) for ending in ("", ".1"))
        return first.computed(np.add, second, shape=shape)
    frames = reader.config.count("temporal_patch_size")
    return reader.patch_kernel(("patch_embed.proj.weight", ""), frames).computed(sum_of_frames, shape=shape)


def sum_of_frames(kernel: Floats) -> Floats:
    return np.asarray(kernel.sum(axis=2))


def _folder_settings(whole: CheckpointConfig, processor: CheckpointConfig) -> dict[str, Any]:
    vision, size = whole.section("vision_config"), processor.section("size")
    kind = whole.get("model_type")
    return {
        "num_hidden_layers": vision.get("depth", 32 if kind == "qwen2_5_vl" else 27),
        "deepstack_visual_indexes": vision.get("deepstack_visual_indexes", [8, 16, 24] * kind.startswith("qwen3_vl")),
        "num_attention_heads": vision.get("num_heads", 16),
        "min_pixels": processor.get("min_pixels", size.get("shortest_edge", 56**2)),
        "max_pixels": processor.get("max_pixels", size.get("longest_edge", 1280 * 28**2)),
        "image_token_id": whole.get("image_token_id", 151655 if "_vl" in kind else 248056),
    }


def _qwen3_mmproj_settings(file: Mmproj) -> dict[str, Any]:
    """The converter leaves out the limits on a picture's area, so they are those of the published processors."""
    return {
        "num_position_embeddings": (file.vision.count("image_size") // file.vision.count("patch_size")) ** 2,
        "deepstack_visual_indexes": [
            i for i, is_read in enumerate(file.vision.items("is_deepstack_layers")) if is_read
        ],
        "min_pixels": file.vision.get("image_min_pixels", 256**2),
        "max_pixels": file.vision.get("image_max_pixels", 4096**2),
        "image_token_id": file.token("<|image_pad|>"),
    }


def _qwen2_5_mmproj_settings(file: Mmproj) -> dict[str, Any]:
    period = file.vision.count("n_wa_pattern")
    return {
        "intermediate_size": file.vision.get("feed_forward_length") or 1,
        "fullatt_block_indexes": list(range(period - 1, min(file.vision.count("block_count"), 4096), period)),
        "window_size": file.vision.get("window_size", 112),
        "min_pixels": file.vision.get("image_min_pixels", 56**2),
        "max_pixels": file.vision.get("image_max_pixels", 3584**2),
        "image_token_id": file.token("<|image_pad|>"),
    }


_DEFAULTS = {"spatial_merge_size": 2, "temporal_patch_size": 2}

QWEN3_TOWER = GridVisionTower(
    build=_qwen3,
    model_types=("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe", "qwen4", "qwen4_moe", "qwen4_exp"),
    prefixes={"visual.": "", "vision_tower.": ""},
    defaults=_DEFAULTS
    | {"hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16, "num_position_embeddings": 2304},
    folder_settings=_folder_settings,
    projector_type="qwen3vl_merger",
    architectures=("qwen35", "qwen35moe", "qwen3vl", "qwen3vlmoe", "qwen4exp"),
    mmproj_settings=_qwen3_mmproj_settings,
)
QWEN2_5_TOWER = replace(
    QWEN3_TOWER,
    build=_qwen2_5,
    model_types=("qwen2_5_vl",),
    defaults=_DEFAULTS
    | {"hidden_size": 1280, "intermediate_size": 3420, "patch_size": 14, "window_size": 112}
    | {"fullatt_block_indexes": [7, 15, 23, 31]},
    projector_type="qwen2.5vl_merger",
    architectures=("qwen2vl",),
    mmproj_settings=_qwen2_5_mmproj_settings,
)
