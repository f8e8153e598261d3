"""Qwen3.5's vision tower: SigLIP's layers with 2-D RoPE and resized positions, and an MLP over merged patches."""

import math
from typing import Any

import numpy as np

from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.tensor import Tensor
from shoal.models.building.builder import linear_rows
from shoal.models.building.metadata import CheckpointConfig
from shoal.models.parts import Attention, Linear, Mlp
from shoal.models.spec import Layer, Model, ResizedPositions
from shoal.models.vision.reading import ACROSS, DOWN, MAX_ROWS, GridVisionTower, Mmproj, Vision, VisionReader

_EPSILON = 1e-6


def _build(reader: VisionReader) -> Vision:
    config, width, inner = reader.config, reader.width, reader.config.count("intermediate_size")
    heads = reader.heads(width // config.count("num_attention_heads"), (DOWN, ACROSS), theta=1e4)
    config.check_heads(heads.count, heads.count, heads.size, width)

    def read_layer(layer: VisionReader) -> Layer:
        fused = layer.linear(("attn.qkv", "attn_qkv"), 3 * width)
        query, key, value = (linear_rows(fused, range(first, first + width)) for first in (0, width, 2 * width))
        output = layer.linear(("attn.proj", "attn_out"), width)
        up = layer.linear(("mlp.linear_fc1", "ffn_up"), inner)
        down = layer.linear(("mlp.linear_fc2", "ffn_down"), width, inner)
        return Layer(
            mixer_norm=layer.layer_norm(("norm1", "ln1"), _EPSILON),
            mixer=Attention(heads=heads, query=query, key=key, value=value, output=output),
            mlp_norm=layer.layer_norm(("norm2", "ln2"), _EPSILON),
            mlp=Mlp(up, down, None, config.activation("hidden_act", "gelu_pytorch_tanh")),
        )

    merge, positions = config.count("spatial_merge_size"), config.count("num_position_embeddings")
    if math.isqrt(positions) ** 2 != positions:
        raise config.invalid("num_position_embeddings", "a square number")
    tile_pixels = (config.count("patch_size") * merge) ** 2
    max_rows = max(1, min(config.count("max_pixels") // tile_pixels, MAX_ROWS))
    min_rows = config.count("min_pixels") / tile_pixels
    pictures = reader.pictures("round", merge, max_rows, min_rows=min_rows, grid_positions=True)
    merged = width * merge**2
    up = reader.linear(("merger.linear_fc1", "mm.0"), merged, merged)
    down = reader.linear(("merger.linear_fc2", "mm.2"), reader.text.width, merged)
    model = Model(
        spec=reader.spec(pictures.max_rows * pictures.merge**2),
        embedding=Linear(_kernel(reader), reader.tensor(("patch_embed.proj.bias", "v.patch_embd.bias"), width)),
        patch_positions=ResizedPositions(
            reader.tensor(("pos_embed.weight", "v.position_embd.weight"), positions, width)
        ),
        layers=reader.layers("blocks", read_layer),
        final_norm=reader.layer_norm(("merger.norm", "v.post_ln"), _EPSILON),
        head=Mlp(up, down, None, "gelu"),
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
    vision.require("deepstack_visual_indexes", [])
    return {
        "num_hidden_layers": vision.get("depth", 27),
        "num_attention_heads": vision.get("num_heads", 16),
        "min_pixels": processor.get("min_pixels", size.get("shortest_edge", 56**2)),
        "max_pixels": processor.get("max_pixels", size.get("longest_edge", 1280 * 28**2)),
        "image_token_id": whole.get("image_token_id", 248056),
    }


def _mmproj_settings(file: Mmproj) -> dict[str, Any]:
    """The converter leaves out the limits on a picture's area, so they are those of the published processors."""
    return {
        "num_position_embeddings": (file.vision.count("image_size") // file.vision.count("patch_size")) ** 2,
        "min_pixels": file.vision.get("image_min_pixels", 256**2),
        "max_pixels": file.vision.get("image_max_pixels", 4096**2),
        "image_token_id": file.token("<|image_pad|>"),
    }


VISION_TOWER = GridVisionTower(
    build=_build,
    model_types=("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"),
    prefixes={"visual.": "", "vision_tower.": ""},
    defaults={
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "num_position_embeddings": 2304,
    },
    folder_settings=_folder_settings,
    projector_type="qwen3vl_merger",
    architectures=("qwen35", "qwen35moe", "qwen4exp"),
    mmproj_settings=_mmproj_settings,
)
