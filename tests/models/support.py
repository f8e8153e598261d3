"""What several tests of models share."""

import json
from dataclasses import dataclass

import numpy as np

from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.quantised.scaled import with_scales_applied
from shoal.checkpoints.tensor import DerivedTensor, FileTensor
from shoal.models.build import build_model
from tests.support.scoring import reference_logprobs
from tests.support.tiny_models.recorded import expand, manifest


def median_error(model, case):
    """How far the reference back end's log probabilities are from those that were recorded for a case."""
    return np.median(np.abs(reference_logprobs(model) - manifest(case)["logprobs"]))


@dataclass(frozen=True, eq=False)
class _Integers(DerivedTensor):
    values: list

    def read(self, start, stop):
        return np.array([self.values], "<i8").view(np.uint8)


def load_published(path, quant="none", folder=None):
    """A published model, from its recorded config and shapes. Its weights are in no file, so reading one fails."""
    record, absent = json.loads(path.read_text()), path.with_name("absent.safetensors")
    entries = expand(record["tensors"]).items()
    tensors = {name: FileTensor(name, format, tuple(shape), absent, 0) for name, (format, shape) in entries}
    tensors |= {name: _Integers(name, "I64", (len(x),), (), x) for name, x in record.get("integers", {}).items()}
    return build_model(with_scales_applied(Checkpoint("safetensors", folder or path, record["config"], tensors)), quant)
