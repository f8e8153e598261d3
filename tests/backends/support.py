"""Opens a stage on any back end, and compares it with the reference."""

import os
import random
from contextlib import closing
from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest

from shoal import _host
from shoal.backends import select
from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import SampleReadout, SamplingParams, Span, StateUse
from shoal.backends.eager.stage import EagerStage
from shoal.backends.reference import ReferenceStage
from shoal.checkpoints.locate import open_checkpoint
from shoal.models.build import build_model
from shoal.options import ComputeOptions
from tests.support.tiny_models import recorded

HAS_GPU = (
    (_host.has_nvidia_gpu() or _host.has_amd_gpu())
    and "torch" in select.installed_backends()
    and import_module("torch").cuda.is_available()
)
os.environ["TRITON_INTERPRET"] = str(int(not HAS_GPU))  # read when Triton is imported

TOKENS = random.Random(0).choices(range(256), k=210)
CAPACITY = Capacity(pages=128, context=512, step_tokens=320, page_size=32, sequences=4)
BACKENDS = ["cpu", "openvino", "openvino static", "mlx", "torch", "torch with triton"]
ONE_STREAM = [case for case in recorded.CASES if not case.startswith("qwen4")]  # the cases that GPUs run
IN_BFLOAT16 = ["mlx bf16", "torch bf16"]
if HAS_GPU:  # Triton's interpreter has no bfloat16
    IN_BFLOAT16.append("torch with triton bf16")


def needs(name):
    return pytest.mark.skipif(name not in select.installed_backends(), reason=f"needs the {name} extra")


def load(path, quant="none"):
    return build_model(open_checkpoint(path), quant)


def open_stage(backend, model, layers=None):
    """The paths of devices that a test machine lacks run on its CPU. Those of CUDA take a GPU if there is one."""
    name, layers = backend.split()[0], layers or range(model.spec.layers)
    if name not in select.installed_backends():
        pytest.skip(f"needs the {name} extra")
    runtime = select.choose(ComputeOptions(backend=name, device="cpu", threads=None if name == "mlx" else 1))
    requirements = runtime.requirements(model)
    capacity = CAPACITY if requirements.frees_windows else replace(CAPACITY, window_limit=0)
    if backend == "openvino static" and not requirements.refusal:
        from shoal.backends.openvino.graph_cache import Device
        from shoal.backends.openvino.stage import SpanStage

        return closing(SpanStage(model, layers, capacity, Device("CPU", 1), is_static=True))
    if backend.startswith("torch ") and not requirements.refusal:
        return closing(_cuda_stage(backend, model, layers, capacity))
    if backend == "mlx bf16":
        from shoal.backends.mlx.framework import MlxFramework, mx

        return closing(EagerStage(model, layers, capacity, MlxFramework(mx.Device(mx.cpu), mx.bfloat16)))
    return closing(runtime.open(model, layers, capacity))


def _cuda_stage(backend, model, layers, capacity):
    from shoal.backends.torch.framework import TorchFramework, torch

    place = torch.device("cuda" if HAS_GPU else "cpu"), torch.bfloat16 if "bf16" in backend else torch.float32
    if "triton" not in backend:
        return EagerStage(model, layers, capacity, TorchFramework(*place))
    pytest.importorskip("triton")
    from shoal.backends.torch.cuda import CudaStage
    from shoal.backends.torch.graphs import CudaRecorder
    from shoal.backends.torch.triton_framework import TritonFramework
    from tests.backends.torch.interpreter import StandInRecorder

    if not model.spec.causal:
        return EagerStage(model, layers, capacity, TritonFramework(*place))
    recorder = CudaRecorder(place[0]) if HAS_GPU else StandInRecorder()
    return CudaStage(model, layers, capacity, TritonFramework(*place), recorder)


def reference(model):
    return ReferenceStage(model, range(model.spec.layers), replace(CAPACITY, window_limit=0).layout(model))


def span(start, stop, pages=range(7), tokens=TOKENS, groups=1):
    """Every row is read. A recurrent state stays in slot 0."""
    count = stop - start
    state = StateUse(0 if start else None, [(count, 0)])
    return Span(
        start, tokens[start:stop], [pages] * groups, SampleReadout(SamplingParams(), samples=count), state=state
    )


def logits(stage, spans, hidden=None):
    rows = stage.forward(spans, hidden)
    return np.concatenate([stage.logits(rows[at : at + 64]).copy() for at in range(0, len(rows), 64)])


def row_errors(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)


def assert_close(actual, expected, tolerance=0.003):
    """Row by row. The default allows for keys and values in float16."""
    assert (worst := row_errors(actual, expected).max()) < tolerance, worst
