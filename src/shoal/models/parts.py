"""The parts that layers are made of, as frozen data. `forward` has the mathematics of each.

Linears, norms and RoPE come first. Then come the mixers, through which a token sees other tokens: attention and the
recurrent kinds. Last come the mixtures of experts, and the parts that work on several residual streams.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shoal._literals import KvType
from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.lora import LowRank
from shoal.checkpoints.tensor import Tensor
from shoal.models import maths

Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "relu2", "sigmoid", "softplus"]


@dataclass(frozen=True)
class Rope:
    """NeoX-style RoPE. With n frequencies, dimension i of a head rotates with i + n, and those from 2n on don't."""

    frequencies: tuple[float, ...]  # in radians per position
    scale: float = 1.0  # multiplies the rotated dimensions
    # (beta, period): at position p the scale grows by a factor of 1 + beta x ln(1 + p // period), as in Llama 4.
    growth: tuple[float, int] | None = None
    # In 2-D and multimodal RoPE, the coordinate that each frequency turns with: 0 is time, 1 is down, and 2 is across.
    axes: tuple[int, ...] | None = None

    def growth_alone(self) -> "Rope":
        """A RoPE whose only cosine is this one's growth, for the dimensions that don't rotate."""
        return Rope((0.0,), growth=self.growth, axes=(0,))

    def table(self, start: int, stop: int) -> Floats:
        return self.at(np.arange(start, stop))

    def at(self, positions: ArrayLike) -> Floats:
        """The table of [positions, (cos, sin), n]. A position is one number, or three coordinates.

        Angles are rounded to float32, as in training.
        """
        coordinates = np.asarray(positions)
        coordinates = coordinates[:, None] if coordinates.ndim == 1 else coordinates[:, self.axes or (0,)]
        angles = (coordinates.astype(np.float32) * np.array(self.frequencies, np.float32)).astype(np.float64)
        table = self.scale * np.stack(maths.cos_and_sin(angles), axis=1)
        if self.growth:
            beta, period = self.growth
            periods, places = np.unique(coordinates // period, return_inverse=True)
            table *= 1 + beta * np.array([maths.log(1 + each) for each in periods])[places][:, None]
        return np.asarray(table, np.float32)


@dataclass(frozen=True)
class Norm:
    """RMSNorm, or LayerNorm if it has a bias."""

    weight: Tensor
    epsilon: float
    bias: Tensor | None = None
    # If set, each group of this many columns is RMS-normalised separately. The weight covers one group, or all of them.
    group: int | None = None
    updates: tuple[Tensor | None, ...] = ()  # empty, or for each of the model's adapters any weight of its own


@dataclass(frozen=True)
class Bounds:
    """The limits of a clip. Each tensor has one value."""

    low: Tensor
    high: Tensor

    def read(self) -> tuple[float, float]:
        return self.low.dense().item(), self.high.dense().item()


@dataclass(frozen=True)
class Linear:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    clips: tuple[Bounds, Bounds] | None = None  # for its input and its output; only in attention and gated MLPs
    updates: tuple[LowRank | None, ...] = ()  # LoRA updates: empty, or one for each of the model's adapters


@dataclass(frozen=True)
class Mlp:
    """down(activation(gate(x)) * up(x)), or with no gate down(activation(up(x)))"""

    up: Linear
    down: Linear
    gate: Linear | None
    activation: Activation
    # gpt-oss's SwiGLU: down(activation(min(gate(x), clamp)) * (clip(up(x), -clamp, clamp) + 1))
    clamp: float | None = None


@dataclass(frozen=True)
class Convolution:
    """Causal and depthwise: a column's output is a weighted sum of its own last few inputs, which start as zeros."""

    weight: Tensor  # [columns, taps], the oldest input's tap first
    bias: Tensor | None = None
    activation: Activation | None = None

    @property
    def state_size(self) -> int:
        """The number of values that a sequence carries from one step to the next."""
        return self.weight.rows * (self.weight.columns - 1)


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """Chooses the positions that a query attends to, in *blocks* of adjacent ones, with small heads of its own.

    A block's key is the mean of its tokens' keys, normed, and rotated as its first token. Its score is the sum over the
    indexer's heads of max(query . key, 0). A query sees the best blocks that are complete, with ties going to the
    earliest, and the positions after the last complete one.
    """

    heads: int
    size: int
    block: int  # positions
    chosen: int  # blocks
    query_norm: Norm
    key_norm: Norm


@dataclass(frozen=True, kw_only=True)
class Heads:
    """The settings of the attention operator in one layer. Each norm applies to each head, before RoPE."""

    count: int
    kv_count: int
    size: int  # head_dim: the width of a query and of a key
    scale: float  # multiplies the scores
    score_cap: float | None = None  # they then become cap * tanh(scores / cap)
    rope: Rope | None = None  # any `growth` applies to the queries alone
    window: int | None = None  # a sliding window's size, counting the token itself; in an encoder, for each side
    # An encoder's relative position bias: [heads, 2 x context - 1], by key position minus query position, rising.
    position_bias: Tensor | None = None
    bidirectional_pictures: bool = False  # a picture's tokens see the later ones of that picture too
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    sinks: Tensor | None = None  # for each head, a score that joins the softmax and has no value
    kv_layer: int | None = None  # the earlier layer whose cache it reads, if it stores none of its own
    latent_size: int | None = None  # MLA: only keys are stored, and a key's last `latent_size` values are its value
    kv_type: KvType = "f16"  # 16 or 8 bits for each number in the cache
    indexer: Indexer | None = None  # makes the attention sparse. It has the same RoPE.

    @property
    def value_size(self) -> int:
        return self.latent_size or self.size

    @property
    def reach(self) -> int | None:
        """The most positions that a query attends to, if there is a limit."""
        return self.indexer.chosen * self.indexer.block if self.indexer else self.window

    @property
    def kv_bytes(self) -> int:
        """The bytes of KV cache that the layer stores for each token."""
        if self.kv_layer is not None:
            return 0
        numbers = -(-self.size // 4) * 4 * (1 if self.latent_size else 2)
        size = self.kv_count * (numbers * (2 if self.kv_type == "f16" else 1) + 4)  # with two scales of 2 bytes
        if self.indexer and self.rope:  # a token's key, and its share of its block's key and rotation
            size += (
                2 * self.indexer.size + (2 * self.indexer.size + 8 * len(self.rope.frequencies)) // self.indexer.block
            )
        return size


@dataclass(frozen=True, kw_only=True)
class Attention:
    heads: Heads
    query: Linear
    key: Linear | None  # this and `value` are None in a layer that reads another layer's KV cache
    value: Linear | None  # may be `key` itself
    joint_norms: tuple[Norm, Norm] | None = None  # of all heads' queries together, and of all their keys
    gate: Linear | None = None  # multiplies the heads' outputs. It has an output for each of those, or for each head.
    gate_activation: Activation = "sigmoid"
    index: tuple[Linear, Linear] | None = None  # the queries and the key of `Heads.indexer`
    output: Linear


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """DeepSeek's MLA, in its absorbed form: all heads attend over one compressed key, [RoPE part, latent]."""

    heads: Heads
    query_down: tuple[Linear, Norm] | None  # the queries' low-rank down-projection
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
    """LFM2's gated short convolution: output(output_gate(x) * convolution(input_gate(x) * input(x)))"""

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
    # Value head h takes key head h % key_heads, as in Qwen3.5's GGUF files. Otherwise adjacent ones share one.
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
    gate_activation: Activation = "silu"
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
    groups: int  # the adjacent heads of a group share B and C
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


def state_size(mixer: Mixer | None) -> int:
    """The number of float32 values in a sequence's recurrent state in this mixer."""
    if isinstance(mixer, GatedDelta | Mamba2):
        return mixer.convolution.state_size + mixer.scan.state_size
    return mixer.convolution.state_size if isinstance(mixer, ShortConv) else 0


@dataclass(frozen=True, kw_only=True)
class TopKRouting:
    """How a token's router logits choose its experts and weigh them. Ties go to the lowest expert."""

    active: int  # experts for each token
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalised: bool = True  # the chosen scores are divided by their sum plus `epsilon`
    epsilon: float = 0.0
    selection_bias: Tensor | None = None  # added to sigmoid scores for the choice, but not for the weights
    # With sigmoid scores, the choice is within the `active_groups` whose two best experts score highest together.
    groups: int = 1
    active_groups: int = 1
    scale: float = 1.0  # multiplies the weights at the end
    expert_scales: Tensor | None = None  # a further factor for each expert


@dataclass(frozen=True, kw_only=True)
class Experts:
    """Each token takes the weighted sum of a few routed experts, and any shared one."""

    router: Linear
    router_cap: float | None = None  # its logits become cap * tanh(logits / cap)
    routing: TopKRouting
    experts: tuple[Mlp, ...]  # all with the same shapes and formats
    shared: Mlp | None = None
    shared_gate: Linear | None = None  # with one output, whose sigmoid weighs the shared expert
    latent: tuple[Linear, Linear] | None = None  # into and out of a narrower space that the routed experts work in


@dataclass(frozen=True, kw_only=True)
class DenseAndExperts:
    """Gemma 4's sum of a dense MLP and routed experts, where each branch has its own norms."""

    dense_norm: Norm
    dense: Mlp
    after_dense: Norm
    router_norm: Norm
    experts_norm: Norm
    experts: Experts
    after_experts: Norm


FeedForward = Mlp | Experts | DenseAndExperts


def experts_of(mlp: FeedForward | None) -> Experts | None:
    if isinstance(mlp, DenseAndExperts):
        return mlp.experts
    return mlp if isinstance(mlp, Experts) else None


@dataclass(frozen=True, kw_only=True)
class StreamMixer:
    """Qwen4's gated residual. A row has several residual *streams* side by side, and a branch reads a mix of them:

    mix = the mean over the streams of n * sigmoid(up(silu(down(n) / streams))), where n = norm(row)

    Each stream then gains the branch's output times 2 * sigmoid(inject(n) / streams).
    """

    norm: Norm  # of each stream
    down: Linear
    up: Linear
    inject: Linear | None = None  # None where the mix goes to the LM head

    @property
    def streams(self) -> int:
        assert self.norm.group
        return self.norm.weight.columns // self.norm.group


@dataclass(frozen=True, kw_only=True)
class NgramTable:
    """Embeddings of the n-grams that end at a token. Each *head* hashes one to a row in its own part of the table.

    There are equally many heads for 2-grams, for 3-grams and so on, and their rows are put side by side.
    """

    table: Tensor
    multipliers: tuple[int, ...]  # for the token, the one before it, and so on
    offsets: tuple[int, ...]  # each head's first row
    sizes: tuple[int, ...]
    boundary: int  # the token that ends a text. It stands in for all that come before it, or before the sequence.

    @property
    def history(self) -> int:
        """How many earlier tokens the longest n-gram has."""
        return len(self.multipliers) - 1

    def rows(self, windows: NDArray[np.int64]) -> NDArray[np.int64]:
        """[tokens, heads], from [tokens, history + 1] with each token and those before it, the latest first."""
        windows = windows.copy()
        windows[:, 1:][np.logical_or.accumulate(windows[:, 1:] == self.boundary, axis=1)] = self.boundary
        hashes = np.bitwise_xor.accumulate(windows * np.array(self.multipliers, np.int64), axis=1)[:, 1:]
        return np.asarray(hashes.repeat(len(self.sizes) // self.history, axis=1) % self.sizes + self.offsets, np.int64)


@dataclass(frozen=True, kw_only=True)
class NgramMemory:
    """Adds a token's n-gram embeddings e to each residual stream, as far as they match the stream:

    match = query_norm(stream) . key_norm(the stream's part of key(e)) / sqrt(width)
    found = value(e) * sigmoid(sign(match) * sqrt(|match|))
    stream += found + convolution(convolution_norm(found))
    """

    ngrams: NgramTable
    key: Linear
    value: Linear
    query_norm: Norm
    key_norm: Norm
    convolution_norm: Norm
    convolution: Convolution
