"""Pixtral's vision tower, with the patch merger of Ministral 3 and Mistral Small: Llama's layers with 2-D RoPE."""

import math
from typing import Any

import numpy as np

from shoal.models.building.attention import to_neox_order
from shoal.models.building.metadata import CheckpointConfig
from shoal.models.parts import Attention, Linear, Mlp
from shoal.models.spec import Layer, Merger, Model
from shoal.models.vision.reading import ACROSS, DOWN, MAX_ROWS, GridVisionTower, Mmproj, Vision, VisionReader

_EPSILON = 1e-5


def _build(reader: VisionReader) -> Vision:
    config, width, inner = reader.config, reader.width, reader.config.count("intermediate_size")
    heads = reader.heads(width // config.count("num_attention_heads"), (DOWN, ACROSS), theta=1e4, alternating=True)
    config.check_heads(heads.count, heads.count, heads.size, width)

    def read_layer(layer: VisionReader) -> Layer:
        query, key, value = (layer.linear((f"attention.{each}_proj", f"attn_{each}"), width) for each in "qkv")
        if layer.tensors.is_gguf:
            query, key = (to_neox_order(each, heads.size, heads.size) for each in (query, key))
        output = layer.linear(("attention.o_proj", "attn_out"), width)
        up, gate = (layer.linear((f"feed_forward.{each}_proj", f"ffn_{each}"), inner) for each in ("up", "gate"))
        down = layer.linear(("feed_forward.down_proj", "ffn_down"), width, inner)
        return Layer(
            mixer_norm=layer.rms_norm(("attention_norm", "ln1"), _EPSILON),
            mixer=Attention(heads=heads, query=query, key=key, value=value, output=output),
            mlp_norm=layer.rms_norm(("ffn_norm", "ln2"), _EPSILON),
            mlp=Mlp(up, down, gate, config.activation("hidden_act", "gelu")),
        )

    merge, patch, edge = (config.count(key) for key in ("spatial_merge_size", "patch_size", "longest_edge"))
    pictures = reader.pictures(
        "fit",
        merge,
        min(math.ceil(edge / (patch * merge)) ** 2, MAX_ROWS),
        edge=edge,
        merging="interleave",
        line_break="[IMG_BREAK]",
        closing="[IMG_END]",
    )
    kernel = reader.patch_kernel(("patch_conv.weight", "v.patch_embd.weight"))
    up = reader.linear(("projector.linear_1", "mm.1"), reader.text.width)
    down = reader.linear(("projector.linear_2", "mm.2"), reader.text.width, reader.text.width)
    merger = reader.linear(("projector.patch_merger.merging_layer", "mm.patch_merger"), width, width * merge**2)
    reader.tensors.skip("v.token_embd.img_break")  # a copy of the text model's row
    model = Model(
        spec=reader.spec(pictures.max_rows * pictures.merge**2),
        embedding=Linear(kernel.computed(np.ravel, shape=(width, 3 * patch**2))),
        embedding_norm=reader.rms_norm(("ln_pre", "v.pre_ln"), _EPSILON),
        layers=reader.layers("transformer.layers", read_layer),
        final_norm=reader.rms_norm(("projector.norm", "mm.input_norm"), config.number("rms_norm_eps")),
        merger=Merger(linear=merger),
        head=Mlp(up, down, None, config.activation("projector_hidden_act", "gelu")),
    )
    return model, pictures


def _folder_settings(whole: CheckpointConfig, processor: CheckpointConfig) -> dict[str, Any]:
    whole.section("vision_config").require("model_type", "pixtral")
    whole.require("vision_feature_layer", -1)
    return {
        "patch_size": whole.section("vision_config").get("patch_size", 16),
        "spatial_merge_size": whole.get("spatial_merge_size", 2),
        "projector_hidden_act": whole.get("projector_hidden_act"),
        "rms_norm_eps": whole.section("text_config").get("rms_norm_eps", _EPSILON),
        "longest_edge": processor.section("size").get("longest_edge"),
        "image_token_id": whole.get("image_token_id", whole.get("image_token_index", 10)),
    }


def _mmproj_settings(file: Mmproj) -> dict[str, Any]:
    return {
        "hidden_act": "gelu" if file.keys.get("use_gelu") else "silu",
        "longest_edge": file.vision.get("preproc_image_size", file.vision.get("image_size")),
        "image_token_id": file.token("[IMG]"),
    }


VISION_TOWER = GridVisionTower(
    build=_build,
    model_types=("mistral3",),
    prefixes={"vision_tower.vision_model.": "", "vision_tower.": "", "multi_modal_projector.": "projector."},
    defaults={"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16},
    folder_settings=_folder_settings,
    projector_type="pixtral",
    architectures=("mistral3", "llama"),
    mmproj_settings=_mmproj_settings,
)
