"""SigLIP's vision transformer, and CLIP's, which adds a class token. Both read squares of one size."""

from dataclasses import replace

import numpy as np

from shoal.checkpoints.blocks import Floats
from shoal.models import maths
from shoal.models.building.mmproj import Mmproj
from shoal.models.metadata import Config, TensorLoader
from shoal.models.mixers import Attention, Heads
from shoal.models.primitives import Linear, Mlp, Norm
from shoal.models.spec import Layer, Model, ModelSpec

# In an mmproj file, by the name in safetensors.
_GGUF_NAMES = {
    "embeddings.patch_embedding": "patch_embd",
    "embeddings.position_embedding": "position_embd",
    "embeddings.class_embedding": "class_embd",
    "pre_layrnorm": "pre_ln",
    "post_layernorm": "post_ln",
    "encoder.layers": "blk",
    "layer_norm1": "ln1",
    "layer_norm2": "ln2",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    **{f"self_attn.{each}_proj": f"attn_{each}" for each in ("q", "k", "v", "out")},
}


def with_class_row(positions: Floats, embedding: Floats) -> Floats:
    """CLIP's first row is a patch of zeros here, so its embedding goes with its position."""
    return np.concatenate([positions[:1] + embedding, positions[1:]])


def colours_first(kernel: Floats) -> Floats:
    return kernel.transpose(0, 3, 1, 2)


def mmproj_settings(file: Mmproj) -> Config:
    """The tower's metadata under the keys of transformers' vision_config."""
    keys, vision = file.keys, file.vision
    activation = "gelu_pytorch_tanh" if keys.get("use_gelu") else "silu" if keys.get("use_silu") else "quick_gelu"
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


def read_siglip(
    settings: Config, tensors: TensorLoader, *, layers: int | None = None, clip: bool = False, final_norm: bool = True
) -> Model:
    """A tower with no head. `layers` takes only the first so many."""
    settings.require("num_channels", 3)
    width, heads, inner = (settings.count(key) for key in ("hidden_size", "num_attention_heads", "intermediate_size"))
    settings.check_heads(heads, heads, width // heads, width)
    patch, layers = settings.count("patch_size"), layers or settings.count("num_hidden_layers")
    rows = (settings.count("image_size") // patch) ** 2 + clip
    root = "v." if tensors.is_gguf else tensors.prefix("embeddings.patch_embedding.weight", "")

    def name(*parts: str) -> str:
        return root + ".".join(_GGUF_NAMES.get(part, part) if tensors.is_gguf else part for part in parts)

    def norm(*parts: str) -> Norm:
        return tensors.layer_norm(name(*parts), width, settings.number("layer_norm_eps"))

    def layer(*prefix: str) -> Layer:
        up, down = name(*prefix, "mlp.fc1"), name(*prefix, "mlp.fc2")
        if tensors.is_gguf and tensors.shape(f"{down}.weight") == (inner, width) != (width, inner):
            up, down = down, up  # as older converters named them
        query, key, value, output = (
            tensors.linear(name(*prefix, f"self_attn.{each}_proj"), width, width) for each in ("q", "k", "v", "out")
        )
        own = Heads(count=heads, kv_count=heads, size=width // heads, scale=maths.inverse_sqrt(width // heads))
        first, second = tensors.linear(up, inner, width), tensors.linear(down, width, inner)
        return Layer(
            mixer_norm=norm(*prefix, "layer_norm1"),
            mixer=Attention(heads=own, query=query, key=key, value=value, output=output),
            mlp_norm=norm(*prefix, "layer_norm2"),
            mlp=Mlp(first, second, None, settings.activation("hidden_act")),
        )

    stored = name("embeddings.patch_embedding", "weight")
    if tensors.shape(stored) == (width, patch, patch, 3) != (width, 3, patch, patch):  # as MLX keeps it
        kernel = tensors.take(stored, width, patch, patch, 3).computed(colours_first)
    else:
        kernel = tensors.take(stored, width, 3, patch, patch)
    bias = None if clip else tensors.take(name("embeddings.patch_embedding", "bias"), width)
    positions = tensors.take(name("embeddings.position_embedding", "weight"), rows, width)
    if clip:
        positions = positions.computed(with_class_row, tensors.take(name("embeddings.class_embedding"), width))
    return Model(
        spec=ModelSpec("vision", layers, width, inner, heads, heads, 1, rows, causal=False),
        embedding=Linear(replace(kernel, shape=(width, 3 * patch**2)), bias),
        positions=positions,
        embedding_norm=norm("pre_layrnorm") if clip else None,
        layers=tuple(layer("encoder.layers", str(index)) for index in range(layers)),
        final_norm=norm("post_layernorm") if final_norm else None,
    )
