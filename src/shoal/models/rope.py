"""Rotary frequencies, with the scalings that extend a context."""

import math

import numpy as np

from shoal.models.metadata import Config
from shoal.models.primitives import Rope


def read_rope(settings: Config, head_size: int, context: int, ctx_size: int | None) -> tuple[Rope, int]:
    """From transformers' rope parameters. Also returns the context that these frequencies are good for."""
    base, rotary_size = settings.number("rope_theta"), int(head_size * settings.number("partial_rotary_factor", 1.0))
    if not 0 < rotary_size <= head_size or rotary_size % 2 or base <= 1:
        raise settings.invalid("rope_theta" if base <= 1 else "partial_rotary_factor", "a value that suits the heads")
    frequencies, scale = base ** -(np.arange(0, rotary_size, 2, dtype=np.float64) / rotary_size), 1.0
    kinds = "default", "linear", "llama3", "yarn", "longrope", "su"
    kind = settings.require("rope_type" if settings.get("rope_type") else "type", *kinds)
    trained = settings.count("original_max_position_embeddings", context)
    if settings.get("long_factor"):  # Phi-3's files have called this su, yarn and longrope
        # transformers changes factors when a sequence passes `trained`, which would make a token depend on later ones.
        is_long, factor = (ctx_size or 0) > trained, settings.number("factor", context / trained)
        frequencies /= settings.numbers("long_factor" if is_long else "short_factor", len(frequencies))
        growth = math.log(max(factor, 1)) / math.log(max(trained, 2))
        scale, context = settings.number("attention_factor", math.sqrt(1 + growth)), context if is_long else trained
    elif kind == "linear":
        frequencies /= settings.number("factor")
    elif kind == "llama3":
        # Low frequencies are interpolated, high ones are kept, and those between are blended.
        edges = settings.number("low_freq_factor"), settings.number("high_freq_factor")
        kept = np.interp(frequencies * trained / (2 * math.pi), edges, [0, 1])
        frequencies *= kept + (1 - kept) / settings.number("factor")
    elif kind == "yarn":
        settings.require("mscale_all_dim", None, 0)
        settings.require("truncate", True)
        factor = settings.number("factor", context / trained)
        # The same idea, with the blend linear in the dimension. These dimensions make beta rotations in training.
        fast, slow = (
            rotary_size * math.log(trained / (2 * math.pi * settings.number(name, turns))) / (2 * math.log(base))
            for name, turns in (("beta_fast", 32), ("beta_slow", 1))
        )
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), rotary_size - 1)
        interpolated = np.clip((np.arange(len(frequencies)) - first) / (last - first or 0.001), 0, 1)
        frequencies *= 1 - interpolated + interpolated / factor
        scale = settings.number("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
        context = max(context, int(min(trained * factor, 1 << 24)))
    elif kind != "default":
        raise settings.invalid("long_factor", "a list of numbers")
    if settings.get("divisors"):  # GGUF stores Llama 3's scaling ready made
        frequencies /= settings.numbers("divisors", len(frequencies))
    return Rope(tuple(frequencies.tolist()), scale), context
