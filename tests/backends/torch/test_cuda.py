"""The stage on a card. It runs on a GPU if there is one, and otherwise in Triton's interpreter."""

from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

import shoal
from shoal.backends import select
from shoal.backends.contract import SampleReadout, SamplingParams, Span, StateUse
from shoal.options import ComputeOptions
from tests.backends.support import HAS_GPU, ONE_STREAM, TOKENS, assert_close, load, logits, open_stage, reference, span
from tests.support.tiny_models import recorded

torch = pytest.importorskip("torch")
pytest.importorskip("triton")

from shoal.backends.torch import runtime  # noqa: E402
from shoal.backends.torch.kernels import attention  # noqa: E402
from shoal.backends.torch.triton_framework import TritonFramework  # noqa: E402
from tests.backends.torch.interpreter import StandInRecorder, summing_as_tensor_cores  # noqa: E402


@pytest.mark.parametrize(
    "name",
    [name if name == "qwen3_5_moe_text" else pytest.param(name, marks=pytest.mark.slow) for name in ONE_STREAM],
)
def test_replayed_decode_steps_match_as_sequences_come_and_go(name, tmp_path):
    model = load(recorded.write_safetensors(tmp_path, name))
    texts, done = [TOKENS[10 * n :][:36] for n in range(4)], [0] * 4
    expected = [logits(reference(model), [span(0, 36, tokens=text)]) for text in texts]
    with open_stage("torch with triton", model) as stage:
        # Three spans are padded to four, and the first crosses into its second page during a replay.
        for step in [
            {0: 31, 1: 2},
            dict.fromkeys([0, 1, 2], 1),
            dict.fromkeys([3, 2, 1, 0], 1),
            dict.fromkeys([2, 3, 0], 1),
        ]:
            spans, wanted = [], []
            for n, count in step.items():
                start, done[n] = done[n], done[n] + count
                own = span(start, done[n], [n + 4, n], texts[n], len(stage.layout.groups))
                spans.append(replace(own, state=StateUse(n if start else None, [(count, n)])))
                wanted.append(expected[n][start : done[n]])
            assert_close(logits(stage, spans), np.concatenate(wanted), 2e-4)
        assert [rows for rows, _ in stage._graphs] == [1, 48, 4]


@pytest.mark.parametrize(
    "name",
    [
        name if name == "gpt_oss_mxfp4" else pytest.param(name, marks=pytest.mark.slow)
        for name in ("qwen3_5_moe_text", "gpt_oss_mxfp4", "glm4_moe_lite", "granite_hybrid", "gemma4_e2b")
    ],
)
def test_a_request_has_the_same_bits_alone_in_chunks_and_in_a_batch_of_32(name, tmp_path, monkeypatch):
    """With a GPU, this is what would let the back end promise that."""

    def own(start, stop):
        return span(start, stop, groups=len(stage.layout.groups))

    model = load(recorded.write_safetensors(tmp_path, name), "q8_0")
    monkeypatch.setattr(attention.AttentionShape, "partition", 32)
    with open_stage("torch with triton" + " bf16" * HAS_GPU, model) as stage, summing_as_tensor_cores():
        steps = [0, 60, 69, 70]
        chunks = np.concatenate([logits(stage, [own(*ends)]) for ends in pairwise(steps)])
        groups, count = len(stage.layout.groups), 31 if HAS_GPU else 1
        others = [
            Span(
                0,
                TOKENS[n:][: 3 if n else 70],
                [range(7, 10) if not n else [9 + n]] * groups,
                None,
                state=StateUse(None, []),
            )
            for n in range(count)
        ]
        pages = min(group.pages for group in stage.layout.groups)
        others = [each for each in others if max(each.pages[0]) < pages]
        monkeypatch.setattr(attention, "_ENOUGH_THREAD_BLOCKS", 1)  # one block takes all of a row's partitions
        assert (logits(stage, [*others, own(0, 70)]) == chunks).all()


def test_a_decode_step_waits_for_the_card_once_with_any_sampling(tmp_path, monkeypatch):
    model, waits, to_host = load(recorded.write_safetensors(tmp_path, "qwen3_5_moe_text")), [], TritonFramework.to_host
    params = SamplingParams(temperature=1, top_p=0.9, presence_penalty=1, bias={3: 1}, logprobs=2)
    readout = SampleReadout(params, history=[1, 2], masks=[b"\x0f"])
    with open_stage("torch with triton", model) as stage:
        monkeypatch.setattr(TritonFramework, "to_host", lambda *arguments: waits.append(1) or to_host(*arguments))
        (result,) = stage.device_sampler([replace(span(0, 1), readout=readout)], None)
    assert len(waits) == 1 and result.tokens[0] < 4 and len(result.logprobs[0].top) == 2


def test_the_stand_in_for_graphs_refuses_what_cuda_would():
    for work in (lambda: torch.ones(1).item(), lambda: torch.ones(1).cpu(), lambda: torch.from_numpy(np.ones(1))):
        (recorder := StandInRecorder()).begin()
        with pytest.raises(AssertionError), torch.inference_mode():
            work()
        recorder.end()


@pytest.fixture
def cards(monkeypatch):
    """Makes PyTorch report cards with these capabilities. An integrated one has the capability None."""

    def pretend(*capabilities):
        def of(device):
            return capabilities[int(str(device)[-1])]

        answers = {
            "device_count": lambda: len(capabilities),
            "get_device_capability": lambda device: of(device) or (11, 0),
            "get_device_name": lambda _: "an old card",
            "get_device_properties": lambda device: SimpleNamespace(is_integrated=of(device) is None),
            "device": nullcontext,
            "mem_get_info": lambda _: (8 * 10**9, 10**10),
            "memory_allocated": lambda _: 10**9,
            "memory_reserved": lambda _: 15 * 10**8,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, answer)
        monkeypatch.setattr(runtime, "_triton_runs", runtime._triton_runs.__wrapped__)
        monkeypatch.setattr(TritonFramework, "try_kernel", lambda _: None)

    return pretend


def test_all_usable_cards_are_offered_each_within_the_cap(cards):
    def offered(**options):
        return [(card.device, card.device_memory()) for card in select.choose(ComputeOptions(**options)).cards()]

    cards(None, (8, 6), (7, 5), (9, 0))
    assert offered(device="cuda") == [("cuda:1", 85 * 10**8), ("cuda:3", 85 * 10**8)]
    assert offered(device="cuda:3", gpu_memory="3GB") == [("cuda:3", 2 * 10**9)]  # other models have the rest
    assert offered(device="cuda:0") == [] and not select.choose(ComputeOptions(device="cuda:0")).outruns_cpu
    with pytest.raises(shoal.ShoalError, match="an old card has no bfloat16"):
        offered(device="cuda:2")


def test_without_a_c_compiler_it_says_so_and_counts_on_floats(tiny, cards, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler.")

    TritonFramework(torch.device("cuda" if HAS_GPU else "cpu"), torch.float32).try_kernel()
    cards((8, 0))
    monkeypatch.setattr(TritonFramework, "try_kernel", fail)
    chosen, model = select.choose(ComputeOptions(device="cuda")), load(tiny, "q4_0")
    assert "Triton can't run (Failed to find C compiler" in caplog.text and "without Triton" in chosen.describe()
    assert chosen.holds_floats and chosen.requirements(model).weights == 2 * model.parameters
