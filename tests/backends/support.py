"""Opens a stage on any back end, and compares it with the reference."""

import os
import random
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from shoal.backends import select
from shoal.backends.common.eager.stage import EagerStage
from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import Readout, SamplingParams, Span, StateUse
from shoal.backends.reference import ReferenceStage
from shoal.checkpoints.locate import open_checkpoint
from shoal.models.build import build_model

os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

TOKENS = random.Random(0).choices(range(256), k=210)
CAPACITY = Capacity(pages=128, context=512, step_tokens=320, page_size=32, sequences=4)
BACKENDS = ["cpu", "openvino", "openvino static", "mlx", "torch", "torch with triton"]


def load(path, quant="none"):
    return build_model(open_checkpoint(path), quant)


def open_stage(backend, model, layers=None):
    """The paths of devices that a test machine lacks run on its CPU."""
    name, layers = backend.split()[0], layers or range(model.spec.layers)
    if name not in select.installed_backends():
        pytest.skip(f"needs the {name} extra")
    runtime = select.choose(select.ComputeOptions(backend=name, device="cpu", threads=None if name == "mlx" else 1))
    prepared = runtime.prepare(model)
    capacity = CAPACITY if prepared.frees_windows else replace(CAPACITY, window_limit=0)
    if backend == "openvino static" and not prepared.refusal:
        from shoal.backends.openvino.stage import Device, SpanStage

        return closing(SpanStage(model, layers, capacity, Device("CPU", 1), is_static=True))
    if backend == "torch with triton" and model.spec.causal:
        pytest.importorskip("triton")
        from shoal.backends.torch.cuda import CudaStage
        from shoal.backends.torch.library import TorchLibrary, torch

        return closing(CudaStage(model, layers, capacity, TorchLibrary(torch.device("cpu"), torch.float32)))
    if backend == "torch bf16":
        from shoal.backends.torch.library import TorchLibrary, torch

        return closing(EagerStage(model, layers, capacity, TorchLibrary(torch.device("cpu"), torch.bfloat16)))
    if backend == "mlx bf16":
        from shoal.backends.mlx.library import MlxLibrary, mx

        return closing(EagerStage(model, layers, capacity, MlxLibrary(mx.Device(mx.cpu), mx.bfloat16)))
    return closing(runtime.open(model, layers, capacity))


def reference(model):
    return ReferenceStage(model, range(model.spec.layers), replace(CAPACITY, window_limit=0).layout(model))


def span(start, stop, pages=range(7), tokens=TOKENS, groups=1):
    """Every row is read. A recurrent state stays in slot 0."""
    count = stop - start
    state = StateUse(0 if start else None, [(count, 0)])
    return Span(start, tokens[start:stop], [pages] * groups, Readout(SamplingParams(), samples=count), state=state)


def logits(stage, spans, hidden=None):
    rows = stage.forward(spans, hidden)
    return np.concatenate([stage.logits(rows[at : at + 64]).copy() for at in range(0, len(rows), 64)])


def row_errors(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)


def assert_close(actual, expected, tolerance=0.003):
    """Row by row. The default allows for keys and values in float16."""
    assert row_errors(actual, expected).max() < tolerance
