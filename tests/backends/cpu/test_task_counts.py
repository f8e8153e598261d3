"""How much work a step's kernels get: enough for many threads at published shapes, and none that nobody reads."""

import ctypes
from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import SampleReadout, SamplingParams, Span, StateUse
from shoal.backends.cpu import stage as cpu_stage
from shoal.backends.cpu.program import Program
from shoal.backends.cpu.recorder import Recorder
from shoal.backends.packing.weights import PackedWeights
from shoal.checkpoints.tensor import FileTensor, constant
from shoal.jit.compiler import Compiler
from shoal.models.parts import (
    Attention,
    Convolution,
    DeltaRule,
    Experts,
    GatedDelta,
    Heads,
    Linear,
    Mlp,
    Norm,
    Rope,
    TopKRouting,
)
from shoal.models.spec import Layer, Model
from tests.backends.cpu import hand_built
from tests.backends.cpu.support import CAPACITY, SPEC, TOKENS, span

WIDTH, CONTEXT, THREADS = 2048, 4096, 32
# These pass once over a few thousand values of a token, in less time than it takes to share them out.
BY_TOKEN = {"embed", "copy_rows", "quantise_rows", "normalise", "gate", "rope_and_store", "route", "scan_coefficients"}
BY_TOKEN |= {"combine", "merge_partitions", "_no_update"}


def linear(rows, columns=WIDTH):
    return Linear(FileTensor("unread", "Q4_0", (rows, columns), None, 0))


def norm(size=WIDTH, **options):
    return Norm(constant(1, size), 1e-6, **options)


def mlp(inner):
    return Mlp(linear(inner), linear(WIDTH, inner), linear(inner), "silu")


def attention(count, kv_count, size):
    heads = Heads(count=count, kv_count=kv_count, size=size, scale=1, rope=Rope((1.0,) * (size // 2)))
    query, key, value = (linear(each * size) for each in (count, kv_count, kv_count))
    return Attention(heads=heads, query=query, key=key, value=value, output=linear(WIDTH, count * size))


def smollm2_1_7b():
    return Layer(mixer=attention(32, 32, 64), mlp=mlp(8192))


def qwen3_30b_a3b():
    experts = Experts(router=linear(128), routing=TopKRouting(active=8), experts=tuple(mlp(768) for _ in range(128)))
    return Layer(mixer=attention(32, 4, 128), mlp=experts)


def qwen35_2b():
    rates = {"decay_rate": constant(-1, 16), "step_bias": constant(0, 16)}
    mixer = GatedDelta(
        qkv=linear(3 * WIDTH),
        gate=linear(WIDTH),
        beta=linear(16),
        step=linear(16),
        convolution=Convolution(replace(constant(1, 12 * WIDTH), shape=(3 * WIDTH, 4)), None, "silu"),
        scan=DeltaRule(key_heads=16, value_heads=16, key_size=128, value_size=128, **rates),
        norm=norm(128, group=128),
        output=linear(WIDTH),
    )
    return Layer(mixer=mixer, mlp=mlp(6144))


@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("shape", [smollm2_1_7b, qwen3_30b_a3b, qwen35_2b])
def test_each_kernel_that_reads_weights_or_a_cache_has_work_for_32_threads(monkeypatch, shape, batch):
    names, calls, end = [None], [], Program.end
    monkeypatch.setattr(Compiler, "address", lambda _, kernel, **__: names.append(kernel.__name__) or len(names) - 1)
    monkeypatch.setattr(Program, "end", lambda program: calls.extend(program._calls) or end(program))
    monkeypatch.setattr(PackedWeights, "fill", Mock())
    monkeypatch.setattr(cpu_stage, "ThreadPool", Mock())
    layer, head = replace(shape(), mixer_norm=norm(), mlp_norm=norm()), linear(49152)
    spec = replace(SPEC, layers=1, width=WIDTH, vocabulary=49152, context=CONTEXT)
    model = Model(spec=spec, embedding=head.weight, layers=(layer,), final_norm=norm(), head=head)
    stage = cpu_stage.CpuStage(model, range(1), Capacity(pages=256, context=CONTEXT, step_tokens=16), threads=THREADS)
    span = Span(CONTEXT - 1, [0], [range(256)], SampleReadout(SamplingParams()), state=StateUse(0, []))
    stage.logits(stage.forward([span] * batch, None))
    if shape is qwen3_30b_a3b:  # the worst routing: all tokens choose the same experts
        rows = stage._batch.expert_rows(stage._batch.read_rows, 128, 8)
        rows._fields[:2] = 8 * batch, 8  # rows and groups

    def claims(call):
        return -(-ctypes.c_int64.from_address(call.count_address).value * call.tasks_per_count // call.grain)

    counts = [(names[call.kernel], claims(call)) for call in calls]
    short = [(name, count) for name, count in counts if count < THREADS and name not in BY_TOKEN]
    # The router's 128 outputs are four pairs of panels.
    assert short == ([("linear", 4), ("sort_by_expert", 1)] if shape is qwen3_30b_a3b else [])
    assert [(name, count) for name, count in counts if name in BY_TOKEN and 0 < count < batch] == []


def test_layers_that_share_a_cache_compute_only_the_rows_that_are_read(make, monkeypatch):
    counts, attention = [], Recorder.attention

    def recording(ops, query, key, *rest):
        counts.append([x and x.rows for x in (query, key)])
        return attention(ops, query, key, *rest)

    monkeypatch.setattr(Recorder, "attention", recording)
    model = hand_built.shared_kv(make)
    with closing(cpu_stage.CpuStage(model, range(5), CAPACITY, threads=1)) as stage:
        every_row = stage.forward([span(TOKENS, 0, 150, range(10))], None)
        last = stage.forward([replace(span(TOKENS, 0, 150, range(10)), readout=SampleReadout(SamplingParams()))], None)
        rows = [[each and ctypes.c_int64.from_address(each.rows_address).value for each in pair] for pair in counts]
    assert rows == [[150, 150], [150, 150], [1, 150], [1, None], [1, None]]
    assert np.array_equal(last, every_row[-1:])
