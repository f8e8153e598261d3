"""Three small models, and digests of the logits and samples that every machine must compute for them.

`shoal doctor` checks these. The models' weights are noise that is the same on every machine.
"""

import hashlib
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shoal.backends.common.sizing import Capacity, pages_for
from shoal.backends.contract import SampleReadout, SamplingParams, Span, StateUse
from shoal.backends.cpu.stage import CpuStage
from shoal.backends.sampling.sampler import Sampler
from shoal.checkpoints import blocks
from shoal.checkpoints.tensor import FileTensor, Tensor
from shoal.jit.target import Target
from shoal.models.building.metadata import CheckpointConfig
from shoal.models.building.recurrent import negative_exp
from shoal.models.building.rope import read_rope
from shoal.models.maths import inverse_sqrt
from shoal.models.parts import (
    Attention,
    Convolution,
    DeltaRule,
    Experts,
    FeedForward,
    GatedDelta,
    Heads,
    Linear,
    Mamba2,
    Mixer,
    Mlp,
    Norm,
    StateSpace,
    TopKRouting,
)
from shoal.models.spec import Layer, Model, ModelSpec

# `python -m tests.expected.make_bits` prints these digests.
RECORDED = {"dense": "44f47fdbf663c831", "MoE": "182da46c93c29d1e", "recurrent": "fb7f30f4145a00bd"}


_STEPS = 75, 1, 4, 17, 1  # the tokens in each step, chosen to reach every kind of tile
_VOCABULARY, _CONTEXT = 256, 1024
_WIDTH, _HEADS, _HEAD_SIZE = 256, 4, 64
# Where a block has its float16 scales, and values that make its weights about a tenth.
_SCALES = {"Q4_0": (0, [2e-2]), "Q8_0": (0, [1e-3]), "Q4_K": (0, [4e-4, 3e-3]), "Q6_K": (208, [6e-5])}


def computed_bits(name: str, target: Target, threads: int) -> str:
    """The digest that this machine computes for one of the models. It should equal `RECORDED[name]`."""
    model, sampler, digest = SAMPLE_MODELS[name](), Sampler(_VOCABULARY), hashlib.sha256()
    pages, start = range(pages_for(sum(_STEPS))), 0
    capacity, tokens = Capacity(len(pages), _CONTEXT, max(_STEPS)), hashlib.shake_128().digest(sum(_STEPS))
    with closing(CpuStage(model, range(model.spec.layers), capacity, threads=threads, target=target)) as stage:
        for count in _STEPS:
            readout = SampleReadout(SamplingParams(temperature=0.8, top_p=0.9), samples=min(count, 8), seed=1)
            state = StateUse(0 if start else None, [(count, 0)])
            span = Span(start, list(tokens[start : start + count]), [pages], readout, state=state)
            for position, logits in enumerate(stage.logits(stage.forward([span], None)), start):
                digest.update(logits.tobytes())
                token = sampler.sample(logits, readout, position, [])
                digest.update(np.array([token, *sampler.logprobs(logits, [token])]).tobytes())
            start += count
    return digest.hexdigest()[:16]


@dataclass(frozen=True, eq=False)
class _Noise(FileTensor):
    """Bytes from a hash of the tensor's name, since NumPy's random streams may change. Floats are in [-1, 1)."""

    def read(self, start: int, stop: int) -> blocks.Bytes:
        data = np.frombuffer(hashlib.shake_128(self.name.encode()).digest(self.size), np.uint8).copy()
        if self.format == "F32":
            data = (data.view(np.int8)[::4] / np.float32(128)).view(np.uint8)
        else:
            offset, values = _SCALES[self.format]
            scales = np.array(values, np.float16).view(np.uint8)
            data.reshape(-1, blocks.block_shape(self.format)[1])[:, offset : offset + len(scales)] = scales
        return data.reshape(self.rows, -1)[start:stop]


class _Parts:
    """Makes a model's parts, with matrices in one format."""

    def __init__(self, format: str) -> None:
        self._format, self._count = format, 0

    def tensor(self, *shape: int, format: str = "F32") -> Tensor:
        self._count += 1
        return _Noise(f"{self._format} {self._count}", format, shape, Path(__file__), 0)

    def linear(self, rows: int = _WIDTH) -> Linear:
        return Linear(self.tensor(rows, _WIDTH, format=self._format))

    def norm(self, group: int | None = None) -> Norm:
        return Norm(self.tensor(group or _WIDTH), 1e-5, group=group)

    def mlp(self) -> Mlp:
        return Mlp(self.linear(), self.linear(), self.linear(), "silu")

    def attention(self, **rope_settings: object) -> Attention:
        settings = CheckpointConfig(Path(__file__), {"rope_theta": 5e5, "factor": 4.0} | rope_settings)
        rope, _ = read_rope(settings, _HEAD_SIZE, _CONTEXT // 4, None)
        heads = Heads(count=_HEADS, kv_count=2, size=_HEAD_SIZE, scale=inverse_sqrt(_HEAD_SIZE), rope=rope)
        key, value = self.linear(2 * _HEAD_SIZE), self.linear(2 * _HEAD_SIZE)
        return Attention(heads=heads, query=self.linear(), key=key, value=value, output=self.linear())

    def decay_rate(self) -> Tensor:
        return self.tensor(_HEADS).computed(negative_exp)

    def convolution(self, columns: int) -> Convolution:
        return Convolution(self.tensor(columns, 4), activation="silu")

    def model(self, *layers: tuple[Mixer, FeedForward], head_format: str | None = None) -> Model:
        spec = ModelSpec("sample", len(layers), _WIDTH, _WIDTH, _HEADS, 2, _VOCABULARY, _CONTEXT)
        table = self.tensor(_VOCABULARY, _WIDTH, format=head_format or self._format)
        built = tuple(
            Layer(mixer_norm=self.norm(), mixer=mixer, mlp_norm=self.norm(), mlp=mlp) for mixer, mlp in layers
        )
        return Model(spec=spec, embedding=table, layers=built, final_norm=self.norm(), head=Linear(table))


def _dense() -> Model:
    parts, rope = _Parts("Q4_K"), {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return parts.model(*((parts.attention(**rope), parts.mlp()) for _ in range(2)), head_format="Q6_K")


def _experts() -> Model:
    parts = _Parts("Q4_0")
    mlp = Experts(router=parts.linear(8), routing=TopKRouting(active=2), experts=tuple(parts.mlp() for _ in range(8)))
    return parts.model((parts.attention(rope_type="yarn"), mlp))


def _recurrent() -> Model:
    parts = _Parts("Q8_0")
    delta = GatedDelta(
        qkv=parts.linear(2 * _WIDTH),
        gate=parts.linear(),
        beta=parts.linear(_HEADS),
        step=parts.linear(_HEADS),
        convolution=parts.convolution(2 * _WIDTH),
        scan=DeltaRule(
            key_heads=2,
            value_heads=_HEADS,
            key_size=_HEAD_SIZE,
            value_size=_HEAD_SIZE,
            decay_rate=parts.decay_rate(),
            step_bias=parts.tensor(_HEADS),
        ),
        norm=parts.norm(_HEAD_SIZE),
        output=parts.linear(),
    )
    mamba = Mamba2(
        xbc=parts.linear(2 * _WIDTH),
        gate=parts.linear(),
        step=parts.linear(_HEADS),
        convolution=parts.convolution(2 * _WIDTH),
        scan=StateSpace(
            heads=_HEADS,
            head_size=_HEAD_SIZE,
            groups=2,
            state_width=_HEAD_SIZE,
            decay_rate=parts.decay_rate(),
            step_bias=parts.tensor(_HEADS),
            skip=parts.tensor(_HEADS),
        ),
        norm=parts.norm(),
        output=parts.linear(),
    )
    return parts.model((delta, parts.mlp()), (mamba, parts.mlp()))


SAMPLE_MODELS: dict[str, Callable[[], Model]] = {"dense": _dense, "MoE": _experts, "recurrent": _recurrent}
