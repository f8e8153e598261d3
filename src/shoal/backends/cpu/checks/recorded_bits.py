"""The logits, log probabilities and sampled tokens that every processor and system must give for the sample models."""

import hashlib
from contextlib import closing

import numpy as np

from shoal.backends.common.sizing import Capacity, pages_for
from shoal.backends.contract import Readout, SamplingParams, Span, StateUse
from shoal.backends.cpu.checks.sample_models import CONTEXT, SAMPLE_MODELS, VOCABULARY
from shoal.backends.cpu.stage import CpuStage
from shoal.backends.jit.target import Target
from shoal.backends.sampling.sampler import Sampler

# `python -m tests.expected.make_bits` prints them.
RECORDED = {"dense": "06ecacd36b0a4e54", "MoE": "75bfdf51d828db5c", "recurrent": "fb7f30f4145a00bd"}


_STEPS = 75, 1, 4, 17, 1  # tokens in each, for tiles of every kind


def computed_bits(name: str, target: Target, threads: int) -> str:
    model, sampler, digest = SAMPLE_MODELS[name](), Sampler(VOCABULARY), hashlib.sha256()
    pages, start = range(pages_for(sum(_STEPS))), 0
    capacity, tokens = Capacity(len(pages), CONTEXT, max(_STEPS)), hashlib.shake_128().digest(sum(_STEPS))
    with closing(CpuStage(model, range(model.spec.layers), capacity, threads=threads, target=target)) as stage:
        for count in _STEPS:
            readout = Readout(SamplingParams(temperature=0.8, top_p=0.9), samples=min(count, 8), seed=1)
            state = StateUse(0 if start else None, [(count, 0)])
            span = Span(start, list(tokens[start : start + count]), [pages], readout, state=state)
            for position, logits in enumerate(stage.logits(stage.forward([span], None)), start):
                digest.update(logits.tobytes())
                token = sampler.sample(logits, readout, position, [])
                digest.update(np.array([token, *sampler.logprobs(logits, [token])]).tobytes())
            start += count
    return digest.hexdigest()[:16]
