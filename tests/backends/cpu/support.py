"""Runs whole models and single operators on the CPU back end. Needs no download, so these tests also run under qemu."""

import random
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest

from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import SampleReadout, SamplingParams, Span
from shoal.backends.cpu.batch import Batch
from shoal.backends.cpu.program import Program
from shoal.backends.cpu.recorder import Recorder
from shoal.backends.cpu.stage import CpuStage
from shoal.backends.cpu.threads import ThreadPool
from shoal.backends.packing.formats import FORMATS
from shoal.backends.packing.weights import PackedWeights
from shoal.backends.reference import ReferenceStage
from shoal.jit.compiler import Compiler
from shoal.jit.target import LOWERINGS, host_targets
from shoal.models.spec import Layer, Model, ModelSpec

TOKENS = random.Random(0).choices(range(260), k=150)  # past a 128-position segment and two groups of rows
# Between them, these take every path of a lowering.
COVERING_FORMATS = "Q4_0", "Q8_0", "Q5_K", "IQ4_XS", "MXFP4", "BF16", "IQ2_XS"
# For tests of whole models, where the formats of under 4 bits are quick only as one mixed file.
MODEL_FORMATS = [pytest.param(name, marks=pytest.mark.slow if each.bits < 4 else ()) for name, each in FORMATS.items()]
SPEC = ModelSpec("test", layers=1, width=64, mlp_width=64, heads=1, kv_heads=1, vocabulary=260, context=512)
CAPACITY = Capacity(pages=128, context=512, step_tokens=320, window_limit=0)  # with one cache group


def _without_better_features(target):
    """Given AVX-512, LLVM would encode the 256-bit lowerings with it."""
    if target.lowering not in ("AVX2", "AVX-VNNI"):
        return target
    needed = sorted(LOWERINGS[target.lowering][1])
    return replace(target, cpu="haswell", features=",".join(f"+{name}" for name in needed))


TARGETS = [_without_better_features(target) for target in host_targets()]  # best first
needs_x86 = pytest.mark.skipif(not host_targets()[0].triple.startswith("x86"), reason="needs x86-64")


def cpu_stage(model, layers=None, threads=2, capacity=CAPACITY, **options):
    layers = layers or range(model.spec.layers)
    return CpuStage(model, layers, capacity, threads=threads, **options)


def span(tokens, start, stop, pages):
    return Span(start, tokens[start:stop], [pages], SampleReadout(SamplingParams(), samples=stop - start))


def logits(stage, spans, hidden=None):
    rows = stage.forward(spans, hidden)
    return np.concatenate([stage.logits(rows[start : start + 64]).copy() for start in range(0, len(rows), 64)])


def one_step_logits(stage, tokens=TOKENS):
    """Also closes the stage."""
    with closing(stage):
        return logits(stage, [span(tokens, 0, len(tokens), range(40))])


def assert_close(actual, expected, tolerance=1e-5):
    """By each row's relative error. The default allows only for float32 rounding."""
    assert actual.shape == expected.shape
    error = (np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
    assert error < tolerance, error


def reference_stage(model):
    return ReferenceStage(model, range(model.spec.layers), CAPACITY.layout(model))


def one_layer_model(mixer=None, spec=SPEC):
    """Enough of a model to lay out the memory of one mixer."""
    return Model(spec=spec, embedding=None, layers=(Layer(mixer=mixer),))


def reference_ops():
    """The reference's operators, for those that don't depend on a step's spans."""
    return reference_stage(one_layer_model())


class OperatorRunner:
    """Records single operators for one target, and replays them as a stage does."""

    def __init__(self, target, tensors):
        self.compiler, self.tensors = Compiler(target), tensors

    def __call__(self, operator, *inputs, spans=None, spec=SPEC, mixer=None, threads=1):
        """operator(ops, *inputs) as an array. Each input has a row for each token of `spans`."""
        with self.recorded(operator, *(x.shape[1] for x in inputs), spec=spec, mixer=mixer, threads=threads) as step:
            return step(*inputs, spans=spans)

    @contextmanager
    def recorded(self, operator, *widths, spec=SPEC, mixer=None, threads=1):
        """Record an operator once for inputs of these widths, and yield a function that runs it on some."""
        program, batch = Program(), Batch(one_layer_model(mixer, spec), range(1), CAPACITY, threads)
        weights = PackedWeights(self.tensors.made)
        ops = Recorder(self.compiler, program, weights, batch)
        buffers = [ops.buffer(batch.all_rows, width) for width in widths]
        result, calls = ops.materialise(operator(ops, *buffers)), program.end()
        weights.fill(threads=1)

        def run(*inputs, spans=None):
            step = batch.load(spans or [Span(0, [0] * len(inputs[0]), [range(40)], None)])
            # NaN, in the inputs' padding, which must not count, and over the results of an earlier run
            for buffer in (result, *buffers):
                buffer.allocation.data[:] = 0xFF
            for buffer, x in zip(buffers, inputs, strict=True):
                buffer.view()[: step.rows] = x
            pool.run(calls)
            return result.view()[: len(step.read) if result.rows is batch.read_rows else step.rows].copy()

        with closing(ThreadPool(self.compiler, threads)) as pool:
            yield run

    def check(self, operator, *inputs, tolerance=1e-5):
        """Compare an operator with the reference's."""
        assert_close(self(operator, *inputs), operator(reference_ops(), *inputs), tolerance)
