"""The usual arrangements of a mixer and an MLP with their norms."""

from shoal.models.building.builder import Scope
from shoal.models.experts import FeedForward
from shoal.models.mixers import Mixer
from shoal.models.spec import Layer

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
