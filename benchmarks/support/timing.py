"""Timing that is fair on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable


def interleaved_medians(*runs: Callable[[], float], rounds: int = 3) -> list[float]:
    """Call the functions in rotation, `rounds` times, and return the median of each one's results."""
    return [statistics.median(column) for column in zip(*([run() for run in runs] for _ in range(rounds)), strict=True)]


def timed(work: Callable[[], object], pause: float = 0.2) -> Callable[[], float]:
    def run() -> float:
        time.sleep(pause)  # the other side's threads spin for a moment
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return run
