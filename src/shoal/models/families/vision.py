"""Vision towers (SigLIP and CLIP), with the connectors and picture settings of Idefics3 and LLaVA."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.checkpoint import read_json
from shoal.models.building.mmproj import Mmproj
from shoal.models.metadata import Config, TensorLoader
from shoal.models.mixers import Attention, Heads
from shoal.models.primitives import Linear, Mlp
from shoal.models.spec import Layer, Model, ModelSpec, PictureSpec

_SIGLIP: dict[str, Any] = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
_TOWER_DEFAULTS = {
    "siglip_vision_model": _SIGLIP,
    "clip_vision_model": _SIGLIP | {"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5},
    "idefics3": _SIGLIP | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32},
}
_LONGEST_EDGE = 4096  # pixels, as in transformers


def with_class_row(positions: Floats, embedding: Floats) -> Floats:
    """CLIP's first row is a patch of zeros here, so its embedding goes with its position."""
    return np.concatenate([positions[:1] + embedding, positions[1:]])


def _idefics3(folder: Path, config: Config, tensors: TensorLoader, text: ModelSpec) -> tuple[Model, PictureSpec]:
    settings = config.merged(_TOWER_DEFAULTS["idefics3"], config.section("vision_config"))
    tower, processor = _tower(settings, tensors, settings.count("num_hidden_layers"), clip=False), _processor(folder)
    root, merge = tensors.prefix("post_layernorm.weight", ""), config.count("scale_factor", 2)
    side = settings.count("image_size") // settings.count("patch_size")
    if side % merge:
        raise config.invalid("scale_factor", f"a divisor of {side}")
    processor.section("max_image_size").require("longest_edge", settings.count("image_size"))
    style: Literal["tiles", "whole"] = "tiles" if processor.get("do_image_splitting", True) else "whole"
    edge = min(processor.section("size").count("longest_edge"), _LONGEST_EDGE)
    pictures = _pictures(processor, settings, config.count("image_token_id", 128257), style, edge, resample=1)
    tower = replace(
        tower,
        final_norm=tensors.layer_norm(f"{root}post_layernorm", tower.spec.width, settings.number("layer_norm_eps")),
        head=tensors.linear("model.connector.modality_projection.proj", text.width, tower.spec.width * merge**2),
    )
    return tower, replace(pictures, merge=merge)


def _llava(folder: Path, config: Config, tensors: TensorLoader, text: ModelSpec) -> tuple[Model, PictureSpec]:
    kind = config.section("vision_config").require("model_type", "clip_vision_model", "siglip_vision_model")
    settings, clip = config.merged(_TOWER_DEFAULTS[kind], config.section("vision_config")), kind == "clip_vision_model"
    depth = settings.count("num_hidden_layers")
    taken = config.require("vision_feature_layer", -2, -1, *range(-depth, -2), *range(1, depth + 1)) % (depth + 1)
    if not taken:
        raise config.invalid("vision_feature_layer", "one of the tower's layers")
    tower, processor = _tower(settings, tensors, taken, clip=clip), _processor(folder)
    processor.require("do_pad", False)
    size, tile = processor.section("size"), settings.count("image_size")
    crops = size.get("shortest_edge") is not None
    processor.require("do_center_crop", crops)
    for key in ("height", "width"):
        (processor.section("crop_size") if crops else size).require(key, tile)
    if not tile <= (edge := size.count("shortest_edge", tile)) <= _LONGEST_EDGE:
        raise size.invalid("shortest_edge", f"{tile} to {_LONGEST_EDGE}")
    token = config.count("image_token_id" if config.get("image_token_id") else "image_token_index", 32000)
    pictures = _pictures(processor, settings, token, "crop" if crops else "stretch", edge, resample=3)
    root = tensors.prefix("linear_1.weight", "multi_modal_projector.")
    up, down = (
        tensors.linear(f"{root}linear_{number}", text.width, inputs)
        for number, inputs in ((1, tower.spec.width), (2, text.width))
    )
    tensors.skip("vision_tower.", "model.vision_tower.")  # the layers after the one that is taken
    dropped = config.require("vision_feature_select_strategy", "default", "full") == "default"
    return (
        replace(tower, head=Mlp(up, down, None, config.activation("projector_hidden_act", "gelu"))),
        replace(pictures, class_rows=int(clip), dropped_rows=int(dropped)),
    )


# By the model_type of config.json.
TOWERS: dict[str, Callable[[Path, Config, TensorLoader, ModelSpec], tuple[Model, PictureSpec]]] = {
    "idefics3": _idefics3,
    "llava": _llava,
}
# By the projector_type of an mmproj file. A builder raises if the file is not for this model.
PROJECTORS: dict[str, Callable[[Mmproj], tuple[Model, PictureSpec]]] = {}


def _tower(settings: Config, tensors: TensorLoader, layers: int, *, clip: bool) -> Model:
    settings.require("num_channels", 3)
    width, heads, inner = (settings.count(key) for key in ("hidden_size", "num_attention_heads", "intermediate_size"))
    settings.check_heads(heads, heads, width // heads, width)
    patch, epsilon = settings.count("patch_size"), settings.number("layer_norm_eps")
    rows = (settings.count("image_size") // patch) ** 2 + clip
    spec = ModelSpec("vision", layers, width, inner, heads, heads, 1, rows, causal=False)
    root = tensors.prefix("embeddings.patch_embedding.weight", "")

    def layer(prefix: str) -> Layer:
        up, down = tensors.linear(f"{prefix}.mlp.fc1", inner, width), tensors.linear(f"{prefix}.mlp.fc2", width, inner)
        return Layer(
            mixer_norm=tensors.layer_norm(f"{prefix}.layer_norm1", width, epsilon),
            mixer=Attention(
                heads=Heads(count=heads, kv_count=heads, size=width // heads, scale=(width // heads) ** -0.5),
                query=tensors.linear(f"{prefix}.self_attn.q_proj", width, width),
                key=tensors.linear(f"{prefix}.self_attn.k_proj", width, width),
                value=tensors.linear(f"{prefix}.self_attn.v_proj", width, width),
                output=tensors.linear(f"{prefix}.self_attn.out_proj", width, width),
            ),
            mlp_norm=tensors.layer_norm(f"{prefix}.layer_norm2", width, epsilon),
            mlp=Mlp(up, down, None, settings.activation("hidden_act")),
        )

    kernel = tensors.take(f"{root}embeddings.patch_embedding.weight", width, 3, patch, patch)
    bias = None if clip else tensors.take(f"{root}embeddings.patch_embedding.bias", width)
    positions = tensors.take(f"{root}embeddings.position_embedding.weight", rows, width)
    if clip:
        positions = positions.computed(with_class_row, tensors.take(f"{root}embeddings.class_embedding", width))
    return Model(
        spec=spec,
        embedding=Linear(replace(kernel, shape=(width, 3 * patch**2)), bias),
        positions=positions,
        embedding_norm=tensors.layer_norm(f"{root}pre_layrnorm", width, epsilon) if clip else None,
        layers=tuple(layer(f"{root}encoder.layers.{index}") for index in range(layers)),
    )


def _processor(folder: Path) -> Config:
    nested = Config(folder, read_json(folder / "processor_config.json", required=False))
    if nested.get("image_processor"):
        return nested.section("image_processor")
    return Config(folder, read_json(folder / "preprocessor_config.json"))


def _pictures(processor: Config, tower: Config, token: int, style: Any, edge: int, *, resample: int) -> PictureSpec:
    for key in ("do_resize", "do_rescale", "do_normalize"):
        processor.require(key, True)
    processor.require("rescale_factor", 1 / 255)
    return PictureSpec(
        token=token,
        style=style,
        edge=edge,
        tile=tower.count("image_size"),
        patch=tower.count("patch_size"),
        resample=processor.require("resample", resample, *range(6)),
        mean=tuple(processor.numbers("image_mean", 3, least=-1)),
        deviation=tuple(processor.numbers("image_std", 3)),
    )
