"""Compares Shoal's reference back end with a JSON list of (checkpoint, peer, log probabilities, tolerance)."""

import json
import sys
from functools import cache
from pathlib import Path

import numpy as np

from shoal import ShoalError
from tests.support.scoring import load, reference_logprobs


@cache
def logprobs(path):
    return reference_logprobs(load(Path(path)))


def agrees(path, peer, expected, tolerance):
    try:
        errors = np.abs(logprobs(path) - expected)
    except ShoalError as error:
        print(f"REFUSED {error}")
        return False
    verdict = "ok" if np.median(errors) < tolerance else "WRONG"
    print(f"{verdict:5} {Path(path).name:52} {peer:12} median {np.median(errors):.5f} largest {errors.max():.5f}")
    return verdict == "ok"


if __name__ == "__main__":
    verdicts = [agrees(*check) for check in json.loads(Path(sys.argv[1]).read_text())]
    sys.exit(not all(verdicts))
