"""An importance matrix for llama.cpp's quantiser, which needs one for the IQ1, IQ2 and IQ3 types."""

from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import shoal
from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import SampleReadout, SamplingParams, Span
from shoal.backends.reference import ReferenceStage
from shoal.checkpoints.locate import open_checkpoint
from shoal.models.build import build_model

_TOKENS = 512
_TOPICS = ("types", "function", "class", "formatstrings")  # not those on which accuracy is measured


def importance_matrix(source: Path) -> dict[str, np.ndarray]:
    """For each matrix of a dense model's F16 file, the mean square of each of its inputs. Kept beside the file."""
    kept = source.with_suffix(".importance.npz")
    if not kept.exists():
        np.savez(kept, **_measure(source))
    return dict(np.load(kept))


def _measure(source: Path) -> dict[str, np.ndarray]:
    squares = {}

    class Watched(ReferenceStage):
        def linear(self, x, linear, residual):
            squares[linear.weight.name] = np.mean(np.square(x), axis=0, dtype=np.float32)
            return super().linear(x, linear, residual)

    encode, model = shoal.Tokenizer.load(source).encode, build_model(open_checkpoint(source))
    tokens = [token for name in _TOPICS for token in encode(" ".join(topics[name].split()))[: _TOKENS // len(_TOPICS)]]
    layout = Capacity(pages=32, context=_TOKENS, step_tokens=_TOKENS, window_limit=0).layout(model)
    with closing(Watched(model, range(model.spec.layers), layout)) as stage:
        stage.forward([Span(0, tokens, [range(32)], SampleReadout(SamplingParams(), samples=len(tokens)))], None)
    return squares
