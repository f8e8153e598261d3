"""Shoal's log probabilities for the tokens of the recorded cases."""

import numpy as np

import shoal
from shoal.backends.contract import CacheGroup, CacheLayout, SampleReadout, SamplingParams, Span, StateUse
from shoal.backends.reference import ReferenceStage
from shoal.checkpoints.locate import open_checkpoint
from shoal.models.build import build_model
from tests.support.tiny_models.recorded import TOKENS, token_logprobs


def load(path):
    return build_model(open_checkpoint(path), "none")


def reference_logprobs(model):
    """In float32 throughout."""
    layers = range(model.spec.layers)
    stage = ReferenceStage(model, layers, CacheLayout(len(TOKENS), (CacheGroup(tuple(layers), None, 1),), 1))
    span = Span(0, TOKENS, [[0]], SampleReadout(SamplingParams(), samples=len(TOKENS)), state=StateUse(None, ()))
    return token_logprobs(stage.logits(stage.forward([span], None)))


def engine_logprobs(path, **options):
    with shoal.Engine(path, **{"ctx_size": 320, "quant": "none", "threads": 1} | options) as engine:
        (result,) = engine.generate(TOKENS, shoal.Sampling(max_tokens=0, prompt_logprobs=True))
    return np.array([each.logprob for each in result.prompt_logprobs])


def reference_hidden(model, tokens, given=None):
    """Each token's row after the final norm, and its logits."""
    layers = range(model.spec.layers)
    stage = ReferenceStage(model, layers, CacheLayout(len(tokens), (CacheGroup(tuple(layers), None, 1),), 1))
    span = Span(0, tokens, [[0]], SampleReadout(SamplingParams(), samples=len(tokens)), state=StateUse(None, ()))
    rows = stage.forward([span], given)
    return stage.norm(rows, model.final_norm), stage.logits(rows)
