"""Draws tokens on the device that has the logits."""

from collections.abc import Sequence

import torch

from shoal.backends.contract import SamplingParams


def draw(logits: torch.Tensor, params: Sequence[SamplingParams], quantiles: Sequence[float]) -> list[int]:
    """As `Sampler` draws: top-k, top-p and min-p, then the inverse CDF in order of token id."""
    peaks, tokens = logits.max(dim=1, keepdim=True)
    size = logits.shape[1]
    if any(params.temperature and params.top_k != 1 for params in params):
        settings = [
            (each.temperature * (each.top_k != 1), min(each.top_k or size, size), each.top_p, each.min_p, quantile)
            for each, quantile in zip(params, quantiles, strict=True)
        ]
        temperature, top_k, top_p, cutoff, quantile = logits.new_tensor(settings, dtype=torch.float64).T[..., None]
        weights = ((logits - peaks) / temperature.clamp(min=1e-30).float()).exp()
        if any(params.top_k or params.top_p < 1 for params in params):
            ranked, last = weights.sort(dim=1, descending=True).values, top_k.long() - 1
            mass = ranked.cumsum(dim=1, dtype=torch.float64)
            last = torch.minimum(last, torch.searchsorted(mass, top_p * mass.gather(1, last)))
            cutoff = torch.maximum(cutoff, ranked.gather(1, last))
        mass = weights.where(weights >= cutoff, 0).cumsum(dim=1, dtype=torch.float64)
        drawn = torch.searchsorted(mass, quantile.clamp(max=1 - 1e-12) * mass[:, -1:], right=True)
        tokens = tokens.where(temperature == 0, drawn.clamp(max=size - 1))
    return tokens.where(peaks.isfinite(), -1)[:, 0].tolist()
