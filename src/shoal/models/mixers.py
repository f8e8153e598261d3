"""The parts of a layer through which tokens see earlier tokens. `forward` has the mathematics of each."""

from dataclasses import dataclass
from typing import Literal

from shoal.checkpoints.tensor import Tensor
from shoal.models.primitives import Convolution, Linear, Norm, Rope

KvType = Literal["f16", "q8_0"]


@dataclass(frozen=True, kw_only=True)
class Heads:
    """All that the attention operator needs to know. Each norm applies to each head, before RoPE."""

    count: int
    kv_count: int
    size: int  # of a query and of a key
    scale: float  # of the scores
    rope: Rope | None = None  # any `growth` applies to the queries alone
    window: int | None = None  # positions that a token sees, its own included; in an encoder, on each side
    # An encoder's, added to the scores: [heads, 2 x context - 1], by key position less query position, rising.
    position_bias: Tensor | None = None
    bidirectional_pictures: bool = False  # a picture's tokens see the later ones of that picture too
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    sinks: Tensor | None = None  # for each head, a score that joins the softmax and has no value
    kv_layer: int | None = None  # the earlier layer whose cache it reads, if it stores none of its own
    latent_size: int | None = None  # if set, only keys are stored, and a key's last so many dimensions are its value
    kv_type: KvType = "f16"  # q8_0 is int8, with a float32 scale for each token's key and value in each head

    @property
    def value_size(self) -> int:
        return self.latent_size or self.size

    @property
    def kv_bytes(self) -> int:
        """What the layer stores for each token."""
        vectors = 0 if self.kv_layer is not None else self.kv_count * (1 if self.latent_size else 2)
        return vectors * (2 * self.size if self.kv_type == "f16" else self.size + 4)


@dataclass(frozen=True, kw_only=True)
class Attention:
    heads: Heads
    query: Linear
    key: Linear | None  # None, as `value` is, in a layer that reads another's cache
    value: Linear | None  # may be `key` itself
    gate: Linear | None = None  # its sigmoid multiplies the heads' outputs
    output: Linear


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """DeepSeek's MLA, in its absorbed form: all heads attend over one compressed key, [RoPE part, latent]."""

    heads: Heads
    query_down: tuple[Linear, Norm] | None  # the queries' low-rank step
    query: Linear  # the dimensions without RoPE, of each head in turn
    query_rope: Linear
    latent: Linear
    latent_norm: Norm
    key_rope: Linear
    key_up: Tensor  # [heads x latent size, query dimensions without RoPE]: takes each head's query to the latent space
    value_up: Tensor  # [heads x output size, latent size]
    output: Linear


@dataclass(frozen=True, kw_only=True)
class ShortConv:
    """LFM2's: output(output_gate(x) * convolution(input_gate(x) * input(x)))"""

    input: Linear
    input_gate: Linear
    output_gate: Linear
    convolution: Convolution
    output: Linear


@dataclass(frozen=True, kw_only=True)
class DeltaRule:
    """The gated delta rule. Each value head has a state S of [key_size, value_size], and for each token:

    q, k = l2norm(q) / sqrt(key_size), l2norm(k)
    S *= exp(decay_rate * softplus(step + step_bias))
    S += outer(k, (v - k @ S) * sigmoid(beta))
    out = q @ S
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    decay_rate: Tensor  # for each value head; negative
    step_bias: Tensor
    # Value head h takes key head h % key_heads, as in Qwen3.5's GGUF files. Otherwise neighbours share a key head.
    tiled: bool = False
    epsilon: float = 1e-6  # added to the sum of squares in l2norm

    @property
    def state_size(self) -> int:
        return self.value_heads * self.key_size * self.value_size

    def key_head(self, value_head: int) -> int:
        return value_head % self.key_heads if self.tiled else value_head // (self.value_heads // self.key_heads)


@dataclass(frozen=True, kw_only=True)
class GatedDelta:
    """Gated DeltaNet, as in Qwen3-Next and Qwen3.5."""

    qkv: Linear  # all heads' queries, then keys, then values
    gate: Linear
    beta: Linear
    step: Linear
    convolution: Convolution
    scan: DeltaRule
    norm: Norm  # of each head's output, before the gate
    output: Linear


@dataclass(frozen=True, kw_only=True)
class StateSpace:
    """Mamba-2's selective scan. Each head has a state S of [state_width, head_size], and for each token:

    dt = clip(softplus(step + step_bias), *step_limits)
    S = S * exp(decay_rate * dt) + outer(B, dt * x)
    out = C @ S + skip * x
    """

    heads: int
    head_size: int
    groups: int  # of neighbouring heads, which share B and C
    state_width: int
    decay_rate: Tensor  # for each head; negative
    step_bias: Tensor
    skip: Tensor
    step_limits: tuple[float, float] = (0.0, float("inf"))

    @property
    def state_size(self) -> int:
        return self.heads * self.state_width * self.head_size


@dataclass(frozen=True, kw_only=True)
class Mamba2:
    xbc: Linear  # all heads' x, then all groups' B, then their C
    gate: Linear
    step: Linear
    convolution: Convolution
    scan: StateSpace
    norm: Norm  # after the gate
    output: Linear


Mixer = Attention | LatentAttention | ShortConv | GatedDelta | Mamba2


def heads_of(mixer: Mixer | None) -> Heads | None:
    return mixer.heads if isinstance(mixer, Attention | LatentAttention) else None


def state_size(mixer: Mixer | None) -> int:
    """The float32 values of a sequence's recurrent state in this mixer."""
    if isinstance(mixer, GatedDelta | Mamba2):
        return mixer.convolution.state_size + mixer.scan.state_size
    return mixer.convolution.state_size if isinstance(mixer, ShortConv) else 0
