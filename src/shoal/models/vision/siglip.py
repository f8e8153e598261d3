"""The fixed-size vision towers, SigLIP and CLIP, with the connectors of Idefics3 (SmolVLM), LLaVA and Gemma 3."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from shoal._errors import CheckpointError
from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.ollama.store import is_manifest
from shoal.checkpoints.tensor import Tensor
from shoal.models import maths
from shoal.models.building.builder import plus_one
from shoal.models.building.metadata import CheckpointConfig, TensorLoader
from shoal.models.parts import Attention, Heads, Linear, Mlp, Norm
from shoal.models.spec import Layer, Merger, Model, ModelSpec, PictureSpec
from shoal.models.vision.reading import Mmproj, Vision, VisionReader, read_processor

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
_DEFAULTS = {
    "siglip_vision_model": _SIGLIP,
    "clip_vision_model": _SIGLIP | {"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5},
    "idefics3": _SIGLIP | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32},
}
_LONGEST_EDGE = 4096  # pixels, as in transformers
_GEMMA3_START = "<start_of_image>"


def _with_class_row(positions: Floats, embedding: Floats) -> Floats:
    """Add CLIP's class embedding to the first position's. The class token is then just a patch of zeros."""
    return np.concatenate([positions[:1] + embedding, positions[1:]])


def _mmproj_settings(file: Mmproj) -> CheckpointConfig:
    """The vision tower's metadata under the keys of transformers' vision_config."""
    keys, vision = file.keys, file.vision
    if keys.get("use_gelu"):
        activation = "gelu_pytorch_tanh"
    elif keys.get("use_silu"):
        activation = "silu"
    else:
        activation = "quick_gelu"
    return vision.merged(
        {
            "hidden_size": vision.count("embedding_length"),
            "intermediate_size": vision.count("feed_forward_length"),
            "num_hidden_layers": vision.count("block_count"),
            "num_attention_heads": vision.count("attention.head_count"),
            "image_size": vision.count("image_size"),
            "patch_size": vision.count("patch_size"),
            "layer_norm_eps": vision.number("attention.layer_norm_epsilon"),
            "hidden_act": activation,
        }
    )


def _read_encoder(
    settings: CheckpointConfig, tensors: TensorLoader, text: ModelSpec, *, clip: bool = False, final_norm: bool = True
) -> Model:
    """The vision transformer, with no head. `clip` adds a class token."""
    settings.require("num_channels", 3)
    root = "" if tensors.is_gguf else tensors.prefix("embeddings.patch_embedding.weight", "")
    reader = VisionReader(settings, tensors, text, root)
    width, count, inner = reader.width, settings.count("num_attention_heads"), settings.count("intermediate_size")
    settings.check_heads(count, count, width // count, width)
    heads = Heads(count=count, kv_count=count, size=width // count, scale=maths.inverse_sqrt(width // count))
    patch, epsilon = settings.count("patch_size"), settings.number("layer_norm_eps")
    rows = (settings.count("image_size") // patch) ** 2 + (1 if clip else 0)

    def read_layer(layer: VisionReader) -> Layer:
        up, down = ("mlp.fc1", "ffn_up"), ("mlp.fc2", "ffn_down")
        if tensors.is_gguf and tensors.shape(f"{layer.name(down)}.weight") == (inner, width) != (width, inner):
            up, down = down, up  # as older converters named them
        query, key, value = (layer.linear((f"self_attn.{each}_proj", f"attn_{each}"), width) for each in "qkv")
        output = layer.linear(("self_attn.out_proj", "attn_out"), width)
        return Layer(
            mixer_norm=layer.layer_norm(("layer_norm1", "ln1"), epsilon),
            mixer=Attention(heads=heads, query=query, key=key, value=value, output=output),
            mlp_norm=layer.layer_norm(("layer_norm2", "ln2"), epsilon),
            mlp=Mlp(layer.linear(up, inner), layer.linear(down, width, inner), None, settings.activation("hidden_act")),
        )

    kernel = reader.patch_kernel(("embeddings.patch_embedding.weight", "v.patch_embd.weight"))
    bias = None if clip else reader.tensor(("embeddings.patch_embedding.bias", "v.patch_embd.bias"), width)
    positions = reader.tensor(("embeddings.position_embedding.weight", "v.position_embd.weight"), rows, width)
    if clip:
        class_embedding = reader.tensor(("embeddings.class_embedding", "v.class_embd"), width)
        positions = positions.computed(_with_class_row, class_embedding)
    return Model(
        spec=reader.spec(rows),
        embedding=Linear(replace(kernel, shape=(width, 3 * patch**2)), bias),
        positions=positions,
        embedding_norm=reader.layer_norm(("pre_layrnorm", "v.pre_ln"), epsilon) if clip else None,
        layers=reader.layers("encoder.layers", read_layer),
        final_norm=reader.layer_norm(("post_layernorm", "v.post_ln"), epsilon) if final_norm else None,
    )


def _idefics3(folder: Path, config: CheckpointConfig, tensors: TensorLoader, text: ModelSpec) -> Vision:
    settings = config.merged(_DEFAULTS["idefics3"], config.section("vision_config"))
    tower, processor = _read_encoder(settings, tensors, text), read_processor(folder)
    merge = _merge_size(settings, config, "scale_factor", 2)
    processor.section("max_image_size").require("longest_edge", settings.count("image_size"))
    style: Literal["tiles", "whole"] = "tiles" if processor.get("do_image_splitting", True) else "whole"
    edge = min(processor.section("size").count("longest_edge"), _LONGEST_EDGE)
    pictures = _pictures(processor, settings, config.count("image_token_id", 128257), style, edge, resample=1)
    head = tensors.linear("model.connector.modality_projection.proj", text.width, tower.spec.width * merge**2)
    return replace(tower, head=head), replace(pictures, merge=merge)


def _idefics3_mmproj(file: Mmproj) -> Vision:
    token, settings = file.token("<image>"), _mmproj_settings(file)
    file.token("<fake_token_around_image>")
    tower = _read_encoder(settings, file.tensors, file.text)
    merge = _merge_size(settings, file.vision, "projector.scale_factor", 2)
    # Older files don't give the size that a picture is scaled to. In every published model it is four tiles long.
    edge = min(file.vision.count("preproc_image_size", 4 * settings.count("image_size")), _LONGEST_EDGE)
    pictures = _pictures(file.vision, settings, token, "tiles", edge, resample=1)
    head = file.tensors.linear("mm.model.fc", file.text.width, tower.spec.width * merge**2)
    return replace(tower, head=head), replace(pictures, merge=merge)


def _llava(folder: Path, config: CheckpointConfig, tensors: TensorLoader, text: ModelSpec) -> Vision:
    kind = config.section("vision_config").require("model_type", "clip_vision_model", "siglip_vision_model")
    settings, clip = config.merged(_DEFAULTS[kind], config.section("vision_config")), kind == "clip_vision_model"
    depth = settings.count("num_hidden_layers")
    taken = config.require("vision_feature_layer", -2, -1, *range(-depth, -2), *range(1, depth + 1)) % (depth + 1)
    if not taken:
        raise config.invalid("vision_feature_layer", "one of the vision tower's layers")
    settings, processor = settings.merged(settings, {"num_hidden_layers": taken}), read_processor(folder)
    tower = _read_encoder(settings, tensors, text, clip=clip, final_norm=False)
    processor.require("do_pad", False)
    size, tile = processor.section("size"), settings.count("image_size")
    crops = size.get("shortest_edge") is not None
    processor.require("do_center_crop", crops)
    for key in ("height", "width"):
        (processor.section("crop_size") if crops else size).require(key, tile)
    if not tile <= (edge := size.count("shortest_edge", tile)) <= _LONGEST_EDGE:
        raise size.invalid("shortest_edge", f"{tile} to {_LONGEST_EDGE}")
    token = config.count(config.either("image_token_id", "image_token_index"), 32000)
    pictures = _pictures(processor, settings, token, "crop" if crops else "stretch", edge, resample=3)
    root = tensors.prefix("linear_1.weight", "multi_modal_projector.")
    up = tensors.linear(f"{root}linear_1", text.width, tower.spec.width)
    down = tensors.linear(f"{root}linear_2", text.width, text.width)
    tensors.skip("vision_tower.", "model.vision_tower.")  # the layers after the feature layer
    dropped = config.require("vision_feature_select_strategy", "default", "full") == "default"
    return (
        replace(tower, head=Mlp(up, down, None, config.activation("projector_hidden_act", "gelu"))),
        replace(pictures, class_rows=int(clip), dropped_rows=int(dropped)),
    )


def _llava_mmproj(file: Mmproj) -> Vision:
    """The file has only the layers up to the feature layer."""
    file.vision.require("image_grid_pinpoints", None)  # LLaVA 1.6's tiles
    file.vision.require("feature_layer", None)
    file.require_architecture("llama")
    names = f"{file.model.path.name} {file.model.metadata.get('general.name')}"
    is_llava = "llava" in names.lower() or is_manifest(file.model.path)  # a manifest lists the model's own mmproj
    if not (is_llava or file.has_token("<image>")):  # nothing else tells it from any other Llama
        raise CheckpointError("it is for LLaVA, and this model has no <image> token and is not named as a LLaVA")
    token, settings = file.token("<image>", "<unk>"), _mmproj_settings(file)
    clip, width = "v.class_embd" in file.tensors, file.text.width
    tower = _read_encoder(settings, file.tensors, file.text, clip=clip, final_norm="v.post_ln.weight" in file.tensors)
    up, down = file.tensors.linear("mm.0", width, tower.spec.width), file.tensors.linear("mm.2", width, width)
    style, edge = "crop" if clip else "stretch", settings.count("image_size")
    pictures = _pictures(file.vision, settings, token, style, edge, resample=3)
    pictures = replace(pictures, class_rows=int(clip), dropped_rows=int(clip))
    return replace(tower, head=Mlp(up, down, None, "gelu")), pictures


def _gemma3(folder: Path, config: CheckpointConfig, tensors: TensorLoader, text: ModelSpec) -> Vision:
    settings, processor = config.merged(_SIGLIP, config.section("vision_config")), read_processor(folder)
    processor.require("do_pan_and_scan", False)
    for key in ("height", "width"):
        processor.section("size").require(key, settings.count("image_size"))
    side = settings.count("image_size") // settings.count("patch_size")
    tokens = config.count("mm_tokens_per_image", 256)
    if side**2 % tokens or math.isqrt(tokens) ** 2 != tokens:
        raise config.invalid("mm_tokens_per_image", f"the square of a divisor of {side}")
    tower = _read_encoder(settings, tensors, text)
    root = tensors.prefix("mm_soft_emb_norm.weight", "multi_modal_projector.")
    tensors.skip(tensors.prefix("head.probe", "?") + "head.")  # SigLIP's own pooling
    norm = tensors.take(f"{root}mm_soft_emb_norm.weight", tower.spec.width).computed(plus_one)
    projection = tensors.take(f"{root}mm_input_projection_weight", tower.spec.width, text.width)
    token = config.count(config.either("image_token_id", "image_token_index"), 262144)
    pictures = _pictures(processor, settings, token, "stretch", settings.count("image_size"), resample=2)
    merge = side // math.isqrt(tokens)
    return _with_gemma3_connector(tower, settings, norm, projection, replace(pictures, merge=merge))


def _gemma3_mmproj(file: Mmproj) -> Vision:
    file.require_architecture("gemma3")
    file.token(_GEMMA3_START)
    # Many files' vocabularies end just before the picture's token. Its embedding is never used, so any other will do.
    token, settings = file.token("<image_soft_token>", "<pad>"), _mmproj_settings(file)
    tower = _read_encoder(settings, file.tensors, file.text)
    merge = _merge_size(settings, file.vision, "projector.scale_factor", 4)
    norm = file.tensors.take("mm.soft_emb_norm.weight", tower.spec.width)
    projection = file.tensors.take("mm.input_projection.weight", tower.spec.width, file.text.width)
    pictures = _pictures(file.vision, settings, token, "stretch", settings.count("image_size"), resample=2)
    return _with_gemma3_connector(tower, settings, norm, projection, replace(pictures, merge=merge))


def _with_gemma3_connector(
    tower: Model, settings: CheckpointConfig, norm: Tensor, projection: Tensor, pictures: PictureSpec
) -> Vision:
    merger, opening = Merger(norm=Norm(norm, settings.number("layer_norm_eps"))), f"\n\n{_GEMMA3_START}"
    return (
        replace(tower, merger=merger, head=Linear(projection.transposed())),
        replace(pictures, merging="mean", marker=_GEMMA3_START, opening=opening, closing="<end_of_image>\n\n"),
    )


def _merge_size(settings: CheckpointConfig, config: CheckpointConfig, key: str, default: int) -> int:
    """How many patches on a side are merged."""
    side, merge = settings.count("image_size") // settings.count("patch_size"), config.count(key, default)
    if side % merge:
        raise config.invalid(key, f"a divisor of {side}")
    return merge


def _pictures(
    processor: CheckpointConfig, settings: CheckpointConfig, token: int, style: Any, edge: int, *, resample: int
) -> PictureSpec:
    for key in ("do_resize", "do_rescale", "do_normalize"):
        processor.require(key, True)
    processor.require("rescale_factor", 1 / 255)
    return PictureSpec(
        token=token,
        style=style,
        edge=edge,
        tile=settings.count("image_size"),
        patch=settings.count("patch_size"),
        resample=processor.require("resample", resample, *range(6)),
        mean=tuple(processor.numbers("image_mean", 3, least=-1)),
        deviation=tuple(processor.numbers("image_std", 3)),
    )


FROM_FOLDER = {"idefics3": _idefics3, "llava": _llava, "gemma3": _gemma3}
FROM_MMPROJ = {"idefics3": _idefics3_mmproj, "mlp": _llava_mmproj, "gemma3": _gemma3_mmproj}
