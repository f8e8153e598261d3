"""Prompts that are long enough for the disk cache."""

import random

import shoal
from shoal.engine.request import GenerateRequest
from shoal.engine.results import join
from shoal.options import LoadOptions

OPTIONS = LoadOptions(ctx_size=768, threads=1, parallel=4, disk_cache=10**8)
SAMPLING = shoal.Sampling(max_tokens=20, temperature=1.0, seed=1, ignore_eos=True, logprobs=True, top_logprobs=3)


def prompt(seed, length=600):
    return random.Random(seed).choices(range(256), k=length)


def run(runner, tokens, **fields):
    """What must be the same, and how many tokens were cached."""
    (result,) = join(runner.submit(GenerateRequest([tokens], SAMPLING, streamed=False, **fields)).mailbox.take())
    return (result.tokens, result.logprobs), result.usage.cached_tokens
