"""How far to draft and how much to verify, from the acceptance and the times that have been measured."""

from collections.abc import Sequence

from shoal.engine.scheduling.drafts import DraftPrice

_BUCKETS = 10
_SHARES = 0.02  # the weight of one token in the moving averages
_RATES = 0.03


class Acceptance:
    """The chance that the target draws a drafted token, by the probability that the drafter gave it."""

    def __init__(self) -> None:
        self._rates = [0.3 + 0.07 * bucket for bucket in range(_BUCKETS)]
        self._counts = [4] * _BUCKETS  # the first guess weighs as much as so many tokens
        self._shares = [1 / _BUCKETS] * _BUCKETS

    def chance(self, probability: float) -> float:
        return self._rates[_bucket(probability)]

    def expected_gain(self, worth: float, cost: float) -> float:
        """Of a token yet to be drafted, which saves `worth` if accepted, and is verified only where that pays."""
        return sum(share * max(0, rate * worth - cost) for share, rate in zip(self._shares, self._rates, strict=True))

    def observe(self, probability: float, *, accepted: bool) -> None:
        bucket = _bucket(probability)
        self._counts[bucket] += 1
        self._rates[bucket] += max(_RATES, 1 / self._counts[bucket]) * (accepted - self._rates[bucket])
        self._shares = [share + _SHARES * ((index == bucket) - share) for index, share in enumerate(self._shares)]


def least_chance(chances: Sequence[float], worth: float, price: DraftPrice) -> float:
    """The chance from which a step's drafts are verified, so that it saves most. Above 1 if none should be."""
    best, least, saved = 0.0, 2.0, 0.0
    for count, chance in enumerate(sorted(chances, reverse=True), 1):
        saved += chance * worth
        if (gain := saved - price.verifying_seconds(count)) > best:
            best, least = gain, chance
    return least


def _bucket(probability: float) -> int:
    return min(int(probability * _BUCKETS), _BUCKETS - 1)
