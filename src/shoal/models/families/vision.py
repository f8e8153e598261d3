"""The connectors and picture settings of Idefics3 (SmolVLM), LLaVA and Gemma 3, whose towers have a fixed size."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from shoal._errors import CheckpointError
from shoal.checkpoints.ollama.store import is_manifest
from shoal.checkpoints.tensor import Tensor
from shoal.models.building.builder import plus_one
from shoal.models.building.mmproj import Mmproj
from shoal.models.building.processor import read_processor
from shoal.models.building.siglip import mmproj_settings, read_siglip
from shoal.models.metadata import Config, TensorLoader
from shoal.models.primitives import Linear, Mlp, Norm
from shoal.models.spec import Merger, Model, ModelSpec, PictureSpec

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
_GEMMA3_START = "<start_of_image>"


def _idefics3(folder: Path, config: Config, tensors: TensorLoader, text: ModelSpec) -> tuple[Model, PictureSpec]:
    settings = config.merged(_TOWER_DEFAULTS["idefics3"], config.section("vision_config"))
    tower, processor = read_siglip(settings, tensors), read_processor(folder)
    merge = _divisor(settings, config, "scale_factor", 2)
    processor.section("max_image_size").require("longest_edge", settings.count("image_size"))
    style: Literal["tiles", "whole"] = "tiles" if processor.get("do_image_splitting", True) else "whole"
    edge = min(processor.section("size").count("longest_edge"), _LONGEST_EDGE)
    pictures = _pictures(processor, settings, config.count("image_token_id", 128257), style, edge, resample=1)
    head = tensors.linear("model.connector.modality_projection.proj", text.width, tower.spec.width * merge**2)
    return replace(tower, head=head), replace(pictures, merge=merge)


def _idefics3_mmproj(file: Mmproj) -> tuple[Model, PictureSpec]:
    token, settings = file.token("<image>"), mmproj_settings(file)
    file.token("<fake_token_around_image>")
    tower, merge = read_siglip(settings, file.tensors), _divisor(settings, file.vision, "projector.scale_factor", 2)
    # Older files don't say how large a picture is made before it is cut up. Every published model has four tiles.
    edge = min(file.vision.count("preproc_image_size", 4 * settings.count("image_size")), _LONGEST_EDGE)
    pictures = _pictures(file.vision, settings, token, "tiles", edge, resample=1)
    head = file.tensors.linear("mm.model.fc", file.text.width, tower.spec.width * merge**2)
    return replace(tower, head=head), replace(pictures, merge=merge)


def _llava(folder: Path, config: Config, tensors: TensorLoader, text: ModelSpec) -> tuple[Model, PictureSpec]:
    kind = config.section("vision_config").require("model_type", "clip_vision_model", "siglip_vision_model")
    settings, clip = config.merged(_TOWER_DEFAULTS[kind], config.section("vision_config")), kind == "clip_vision_model"
    depth = settings.count("num_hidden_layers")
    taken = config.require("vision_feature_layer", -2, -1, *range(-depth, -2), *range(1, depth + 1)) % (depth + 1)
    if not taken:
        raise config.invalid("vision_feature_layer", "one of the tower's layers")
    tower, processor = read_siglip(settings, tensors, layers=taken, clip=clip, final_norm=False), read_processor(folder)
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


def _llava_mmproj(file: Mmproj) -> tuple[Model, PictureSpec]:
    """The file has only the layers up to the one that is taken."""
    file.vision.require("image_grid_pinpoints", None)  # LLaVA 1.6's tiles
    file.vision.require("feature_layer", None)
    file.require_architecture("llama")
    names = f"{file.model.path.name} {file.model.metadata.get('general.name')}"
    is_llava = "llava" in names.lower() or is_manifest(file.model.path)  # Ollama's manifest names the model's own tower
    if not (is_llava or file.has_token("<image>")):  # nothing else tells it from any other Llama
        raise CheckpointError("it is for LLaVA, and this model has no <image> token and is not named as a LLaVA")
    token, settings = file.token("<image>", "<unk>"), mmproj_settings(file)
    clip, width = "v.class_embd" in file.tensors, file.text.width
    tower = read_siglip(settings, file.tensors, clip=clip, final_norm="v.post_ln.weight" in file.tensors)
    up, down = file.tensors.linear("mm.0", width, tower.spec.width), file.tensors.linear("mm.2", width, width)
    style, edge = "crop" if clip else "stretch", settings.count("image_size")
    pictures = _pictures(file.vision, settings, token, style, edge, resample=3)
    return replace(tower, head=Mlp(up, down, None, "gelu")), replace(
        pictures, class_rows=int(clip), dropped_rows=int(clip)
    )


def _gemma3(folder: Path, config: Config, tensors: TensorLoader, text: ModelSpec) -> tuple[Model, PictureSpec]:
    settings, processor = config.merged(_SIGLIP, config.section("vision_config")), read_processor(folder)
    processor.require("do_pan_and_scan", False)
    for key in ("height", "width"):
        processor.section("size").require(key, settings.count("image_size"))
    side, tokens = (
        settings.count("image_size") // settings.count("patch_size"),
        config.count("mm_tokens_per_image", 256),
    )
    if side**2 % tokens or math.isqrt(tokens) ** 2 != tokens:
        raise config.invalid("mm_tokens_per_image", f"the square of a divisor of {side}")
    tower, root = read_siglip(settings, tensors), tensors.prefix("mm_soft_emb_norm.weight", "multi_modal_projector.")
    tensors.skip(tensors.prefix("head.probe", "?") + "head.")  # SigLIP's own pooling
    norm = tensors.take(f"{root}mm_soft_emb_norm.weight", tower.spec.width).computed(plus_one)
    projection = tensors.take(f"{root}mm_input_projection_weight", tower.spec.width, text.width)
    token = config.count("image_token_id" if config.get("image_token_id") else "image_token_index", 262144)
    pictures = _pictures(processor, settings, token, "stretch", settings.count("image_size"), resample=2)
    return _as_gemma3(tower, settings, norm, projection, replace(pictures, merge=side // math.isqrt(tokens)))


def _gemma3_mmproj(file: Mmproj) -> tuple[Model, PictureSpec]:
    file.require_architecture("gemma3")
    file.token(_GEMMA3_START)
    # Many files' vocabularies end just before the picture's token. Its embedding is never used, so any other will do.
    token, settings = file.token("<image_soft_token>", "<pad>"), mmproj_settings(file)
    tower, merge = read_siglip(settings, file.tensors), _divisor(settings, file.vision, "projector.scale_factor", 4)
    norm = file.tensors.take("mm.soft_emb_norm.weight", tower.spec.width)
    projection = file.tensors.take("mm.input_projection.weight", tower.spec.width, file.text.width)
    pictures = _pictures(file.vision, settings, token, "stretch", settings.count("image_size"), resample=2)
    return _as_gemma3(tower, settings, norm, projection, replace(pictures, merge=merge))


def _as_gemma3(
    tower: Model, settings: Config, norm: Tensor, projection: Tensor, pictures: PictureSpec
) -> tuple[Model, PictureSpec]:
    merger, opening = Merger(norm=Norm(norm, settings.number("layer_norm_eps"))), f"\n\n{_GEMMA3_START}"
    return (
        replace(tower, merger=merger, head=Linear(projection.transposed())),
        replace(pictures, merging="mean", marker=_GEMMA3_START, opening=opening, closing="<end_of_image>\n\n"),
    )


# By the model_type of config.json.
TOWERS: dict[str, Callable[[Path, Config, TensorLoader, ModelSpec], tuple[Model, PictureSpec]]] = {
    "idefics3": _idefics3,
    "llava": _llava,
    "gemma3": _gemma3,
}
# By the projector_type of an mmproj file. A builder raises if the file is not for this model.
PROJECTORS: dict[str, Callable[[Mmproj], tuple[Model, PictureSpec]]] = {
    "idefics3": _idefics3_mmproj,
    "mlp": _llava_mmproj,
    "gemma3": _gemma3_mmproj,
}


def _divisor(settings: Config, config: Config, key: str, default: int) -> int:
    """How many patches on a side are merged."""
    side, merge = settings.count("image_size") // settings.count("patch_size"), config.count(key, default)
    if side % merge:
        raise config.invalid(key, f"a divisor of {side}")
    return merge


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
