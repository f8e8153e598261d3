"""What several tests of models share."""

import json

import numpy as np

from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.quantised.scaled import with_scales_applied
from shoal.checkpoints.tensor import FileTensor
from shoal.models.build import build_model
from tests.support.scoring import reference_logprobs
from tests.support.tiny_models.recorded import expand, manifest


def median_error(model, case):
    """How far the reference back end's log probabilities are from those that were recorded for a case."""
    return np.median(np.abs(reference_logprobs(model) - manifest(case)["logprobs"]))


def load_published(path, quant="none", folder=None):
    """A published model, from its recorded config and shapes. Its weights are in no file, so reading one fails."""
    record, absent = json.loads(path.read_text()), path.with_name("absent.safetensors")
    entries = expand(record["tensors"]).items()
    tensors = {name: FileTensor(name, format, tuple(shape), absent, 0) for name, (format, shape) in entries}
    return build_model(with_scales_applied(Checkpoint("safetensors", folder or path, record["config"], tensors)), quant)
