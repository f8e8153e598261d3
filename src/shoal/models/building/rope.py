"""Rotary frequencies, with the scalings that extend a context."""

import math

import numpy as np
from numpy.typing import NDArray

from shoal.models import maths
from shoal.models.building.metadata import CheckpointConfig
from shoal.models.parts import Rope

UNROTATED = 1e20  # a frequency whose divisor is at least this large doesn't rotate


def read_rope(settings: CheckpointConfig, head_size: int, context: int, ctx_size: int | None) -> tuple[Rope, int]:
    """Build RoPE from transformers' rope parameters. Also returns the context length that it is good for."""
    base, rotary_size = settings.number("rope_theta"), int(head_size * settings.number("partial_rotary_factor", 1.0))
    if not 0 < rotary_size <= head_size or rotary_size % 2 or base <= 1:
        raise settings.invalid("rope_theta" if base <= 1 else "partial_rotary_factor", "a value that suits the heads")
    frequencies, scale = _frequencies(base, rotary_size), 1.0
    kind, trained = rope_type(settings), settings.count("original_max_position_embeddings", context)
    if settings.get("long_factor"):  # Phi-3's files have called this su, yarn and longrope
        # transformers changes factors when a sequence passes `trained`, which would make a token depend on later ones.
        is_long, factor = (ctx_size or 0) > trained, settings.number("factor", context / trained)
        frequencies /= settings.numbers("long_factor" if is_long else "short_factor", len(frequencies))
        growth = maths.log(max(factor, 1)) / maths.log(max(trained, 2))
        scale = settings.number("attention_factor", math.sqrt(1 + growth))
        context = context if is_long else trained
    elif kind == "linear":
        frequencies /= settings.number("factor")
    elif kind == "proportional":  # the whole head's frequencies, of which only the highest rotate
        frequencies = _frequencies(base, head_size) / settings.number("factor", 1.0)
        frequencies[rotary_size // 2 :] = 0
    elif kind == "llama3":
        # Low frequencies are interpolated, high ones are kept, and those between are blended.
        low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
        kept = np.clip((frequencies * trained / (2 * math.pi) - low) / (high - low or 1e-9), 0, 1)
        frequencies *= kept + (1 - kept) / settings.number("factor")
    elif kind == "yarn":
        factor = settings.number("factor", context / trained)
        interpolated = _yarn_ramp(settings, rotary_size, trained)
        frequencies *= 1 - interpolated + interpolated / factor
        scale = settings.number("attention_factor", _yarn_scale(settings, factor))
        context = max(context, int(min(trained * factor, 1 << 24)))
    elif kind != "default":
        raise settings.invalid("long_factor", "a list of numbers")
    if settings.get("divisors"):  # GGUF stores Llama 3's and proportional scaling as precomputed divisors
        divisors = np.array(settings.numbers("divisors", len(frequencies)))
        frequencies = np.where(divisors < UNROTATED, frequencies / divisors, 0)
    if not settings.get("llama_4_scaling_beta"):
        return Rope(tuple(frequencies.tolist()), scale), context
    if 2 * len(frequencies) < head_size:  # `Rope` scales only what it rotates
        settings.require("llama_4_scaling_beta", 0)
    return Rope(tuple(frequencies.tolist()), scale, (settings.number("llama_4_scaling_beta"), trained)), context


def rope_type(settings: CheckpointConfig) -> str:
    kinds = "default", "linear", "llama3", "yarn", "longrope", "su", "proportional", "mrope"
    kind = str(settings.require(settings.either("rope_type", "type"), *kinds))
    return "default" if kind == "mrope" else kind  # M-RoPE has the usual frequencies, and a family gives their axes


def yarn_mscale(factor: float, weight: float = 1.0) -> float:
    """YaRN's correction to the magnitude of a query and of a key, for a context that is `factor` times as long."""
    return 1 + 0.1 * weight * maths.log(max(factor, 1))


def _frequencies(base: float, size: int) -> NDArray[np.float64]:
    return maths.powers(base, -np.arange(0, size, 2) / size)


def _yarn_ramp(settings: CheckpointConfig, rotary_size: int, trained: int) -> NDArray[np.float64]:
    """How far each frequency is interpolated, from 0 to 1. The ramp is linear in the dimension's index."""
    log_base = maths.log(settings.number("rope_theta"))
    fast, slow = (  # the dimensions that make beta rotations in training
        rotary_size * maths.log(trained / (2 * math.pi * settings.number(name, turns))) / (2 * log_base)
        for name, turns in (("beta_fast", 32), ("beta_slow", 1))
    )
    if settings.require("truncate", True, False):
        fast, slow = math.floor(fast), math.ceil(slow)
    first, last = max(fast, 0), min(slow, rotary_size - 1)
    return np.clip((np.arange(rotary_size // 2) - first) / (last - first or 0.001), 0, 1)


def _yarn_scale(settings: CheckpointConfig, factor: float) -> float:
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return yarn_mscale(factor, settings.number("mscale")) / yarn_mscale(factor, settings.number("mscale_all_dim"))
    return yarn_mscale(factor)
