"""Muse Glimmer's vision tower: CLIP's layers with 2-D RoPE and windows, and three layers over merged patches."""

import math
from typing import Any

import numpy as np

from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.tensor import Tensor
from shoal.models.building.attention import to_neox_order
from shoal.models.building.metadata import CheckpointConfig
from shoal.models.parts import Attention, Linear, Mlp
from shoal.models.spec import Layer, Merger, Model, ResizedPositions, Windows
from shoal.models.vision.reading import ACROSS, DOWN, MAX_ROWS, GridVisionTower, Mmproj, Vision, VisionReader

_EPSILON = 1e-5  # within a layer
_LANCZOS = 1


def _build(reader: VisionReader) -> Vision:
    config, width, inner = reader.config, reader.width, reader.config.count("intermediate_size")
    heads = reader.heads(width // config.count("num_attention_heads"), (ACROSS, DOWN), theta=1e4)
    config.check_heads(heads.count, heads.count, heads.size, width)

    def read_layer(layer: VisionReader) -> Layer:
        query, key, value = (layer.linear((f"attn.{each}_proj", f"attn_{each}"), width) for each in "qkv")
        if layer.tensors.is_gguf:
            query, key = (to_neox_order(each, heads.size, heads.size) for each in (query, key))
        output = layer.linear(("attn.proj", "attn_out"), width)
        up, down = layer.linear(("mlp.fc1", "ffn_up"), inner), layer.linear(("mlp.fc2", "ffn_down"), width, inner)
        return Layer(
            mixer_norm=layer.layer_norm(("norm1", "ln1"), _EPSILON),
            mixer=Attention(heads=heads, query=query, key=key, value=value, output=output),
            mlp_norm=layer.layer_norm(("norm2", "ln2"), _EPSILON),
            mlp=Mlp(up, down, None, config.activation("hidden_act", "gelu")),
        )

    merge, side = config.count(config.either("spatial_merge_size", "merge_size")), config.count("pos_emb_height")
    config.require("pos_emb_width", side)
    max_rows, ends = (
        min(config.count("max_image_tokens"), MAX_ROWS),
        {"opening": "<|image_start|>", "closing": "<|image_end|>"},
    )
    pictures = reader.pictures("closest", merge, max_rows, merging="interleave", **ends)
    names = ("adapter.fc1", "mm.0"), ("adapter.fc2", "mm.1"), ("projection", "mm.2")
    adapted, activation = (reader.shape(names[0]) or (1,))[0], config.activation("projector_hidden_act", "gelu")
    up, down = reader.linear(names[1], adapted, adapted), reader.linear(names[2], reader.text.width, adapted)
    table = reader.tensor(("patch_embedder.position_embedding_table.weight", "v.position_embd.weight"), side**2, width)
    layers = reader.layers("layers", read_layer)
    # The text model's norm of its embeddings is also the one that ends the tower.
    model = Model(
        spec=reader.spec(max_rows * merge**2),
        embedding=Linear(_kernel(reader)),
        patch_positions=ResizedPositions(table, is_transposed=True),
        embedding_norm=reader.layer_norm(("ln_pre", "v.pre_ln"), config.number("rms_norm_eps")),
        layers=layers,
        windows=Windows(side, _windowed(config, len(layers))),
        final_norm=reader.layer_norm(("ln_post", "v.post_ln"), config.number("rms_norm_eps")),
        merger=Merger(linear=reader.linear(names[0], adapted, width * merge**2), activation=activation),
        head=Mlp(up, down, None, activation),
    )
    return model, pictures


def _windowed(config: CheckpointConfig, count: int) -> tuple[int, ...]:
    if not (kinds := config.items("layer_types")):
        return tuple(index for index in range(count - 1) if (index + 1) % 4)
    if len(kinds) != count or any(kind not in ("window_attention", "full_attention") for kind in kinds):
        raise config.invalid("layer_types", "window_attention or full_attention for each layer")
    return tuple(index for index, kind in enumerate(kinds) if kind == "window_attention")


def _kernel(reader: VisionReader) -> Tensor:
    """A picture fills each video frame of the patch kernel, so their kernels are added. An mmproj file has the sum."""
    shape = reader.width, 3 * reader.config.count("patch_size") ** 2
    if reader.tensors.is_gguf:
        return reader.patch_kernel(("", "v.patch_embd.weight")).computed(np.ravel, shape=shape)
    frames = reader.config.count("patch_temporal")
    stored = reader.tensor(("patch_embedder.patch_embedding.weight", ""), shape[0], frames * shape[1])
    return stored.computed(np.ravel, shape=(shape[0], frames, shape[1])).computed(sum_of_frames, shape=shape)


def sum_of_frames(kernel: Floats) -> Floats:
    return np.asarray(kernel.sum(axis=1))


def _folder_settings(whole: CheckpointConfig, processor: CheckpointConfig) -> dict[str, Any]:
    return {
        "rms_norm_eps": whole.section("vision_config").get("layer_norm_eps", 1e-5),
        "projector_hidden_act": whole.get("projector_hidden_act"),
        "image_token_id": whole.get("image_token_id", 200092),
    }


def _mmproj_settings(file: Mmproj) -> dict[str, Any]:
    side = math.isqrt((file.tensors.shape("v.position_embd.weight") or (1,))[0])
    return {"pos_emb_height": side, "pos_emb_width": side, "image_token_id": file.token("<|patch|>")}


VISION_TOWER = GridVisionTower(
    build=_build,
    model_types=("muse_glimmer",),
    prefixes={"vision_tower.": "", "vision_adapter.": "adapter.", "vision_projection.": "projection."},
    defaults={
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_hidden_layers": 50,
        "num_attention_heads": 16,
        "patch_size": 14,
        "patch_temporal": 2,
        "merge_size": 2,
        "pos_emb_height": 32,
        "pos_emb_width": 32,
        "max_image_tokens": 4096,
        "resample": _LANCZOS,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    },
    folder_settings=_folder_settings,
    projector_type="muse-glimmer",
    architectures=("muse-glimmer",),
    mmproj_settings=_mmproj_settings,
)
