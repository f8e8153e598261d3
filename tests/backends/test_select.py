"""Which back end and device a model gets, and which settings are refused."""

import re

import pytest

import shoal
from shoal.backends import select, speed
from shoal.options import ComputeOptions
from tests.backends.support import HAS_GPU, needs
from tests.support.tiny_models import recorded

GREEDY = shoal.Sampling(max_tokens=24, temperature=0, ignore_eos=True)


@pytest.fixture(autouse=True)
def _accelerators_are_faster(monkeypatch):
    monkeypatch.setattr(select, "speed_ratio", lambda *_: 2.0)


def test_auto_says_why_and_a_missing_extra_gives_its_command(monkeypatch):
    monkeypatch.setattr(select, "installed_backends", lambda: ["cpu"])
    monkeypatch.setattr(select, "_ACCELERATORS", {})
    assert select.choose(ComputeOptions()).describe().endswith("(auto: no GPU found)")
    monkeypatch.setattr(select, "_ACCELERATORS", {"an NVIDIA GPU": ("torch", "cuda", lambda: True)})
    runtime = select.choose(ComputeOptions())
    assert runtime.name == "cpu" and "NVIDIA GPU is not used" in runtime.reason and "'torch>=" in runtime.reason
    with pytest.raises(shoal.ShoalError, match="pip install 'mlx"):
        select.choose(ComputeOptions(backend="mlx"))


@needs("torch")
def test_auto_takes_the_first_accelerator_that_works(monkeypatch):
    present = {"a TPU": ("openvino", "TPU", lambda: True), "a GPU": ("torch", "cpu", lambda: True)}
    monkeypatch.setattr(select, "_ACCELERATORS", present)
    assert (
        select.choose(ComputeOptions(threads=1)).describe() == "torch on cpu, 1 thread (auto: this machine has a GPU)"
    )


@needs("openvino")
def test_auto_gives_the_cpu_a_model_that_its_accelerator_refuses(tmp_path, monkeypatch, caplog):
    folder = recorded.write_safetensors(tmp_path, "lfm2")
    monkeypatch.setattr(select, "_ACCELERATORS", {"an Intel GPU": ("openvino", "CPU", lambda: True)})
    with caplog.at_level("INFO"), shoal.Engine(folder) as engine:
        assert len(engine.generate("a", GREEDY)[0].tokens) == 24
    assert re.search(r"; cpu .*\(auto: the openvino back end can't run lfm2's short convolutions\)", caplog.text)
    with pytest.raises(shoal.ShoalError, match=r"can't run lfm2's short convolutions; use `backend='cpu'`"):
        shoal.Engine(folder, backend="openvino")


@needs("torch")
def test_auto_gives_the_cpu_a_model_that_its_device_has_no_memory_for(tiny, monkeypatch, caplog):
    monkeypatch.setattr(select, "_ACCELERATORS", {"a GPU": ("torch", "cpu", lambda: True)})
    monkeypatch.setattr("shoal.backends.torch.runtime.TorchRuntime.device_memory", lambda self: 10**8)
    with caplog.at_level("INFO"), shoal.Engine(tiny) as engine:
        assert engine._runner.model.card.format == "Q8_0"  # as on any CPU, although torch would have held floats
    assert re.search(r"; cpu .*\(auto: torch on cpu needs 2\d\d MB, and 100 MB is free\)", caplog.text)
    with pytest.raises(
        shoal.ShoalError, match=r"100 MB is free on cpu, and no division with the CPU fits; use `backend='cpu'`"
    ):
        shoal.Engine(tiny, backend="torch", device="cpu")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"backend": "cpu", "device": "GPU"}, "no `device` 'GPU'"),
        pytest.param({"backend": "openvino", "device": "TPU"}, "only CPU", marks=needs("openvino")),
        pytest.param({"backend": "torch", "device": "cuda:9"}, "no `device` 'cuda:9'", marks=needs("torch")),
        pytest.param({"backend": "torch", "device": "cpu", "quant": "q4_0"}, "out `quant`", marks=needs("torch")),
        pytest.param({"backend": "mlx", "threads": 2}, "leave out `threads`", marks=needs("mlx")),
    ],
)
def test_an_option_that_a_back_end_cannot_honour_is_refused(tiny, given, message):
    with pytest.raises(shoal.ShoalError, match=message):
        shoal.Engine(tiny, **given)


@pytest.mark.parametrize("name", select.BACKENDS[1:])
def test_a_runtime_has_the_capabilities_that_a_cluster_plans_with(name):
    assert select.capabilities(name).tensor_split == (name == "cpu")
    if name in select.installed_backends():
        runtime = select.choose(ComputeOptions(backend=name, device="cpu"))
        assert runtime.capabilities == select.capabilities(name)


@needs("torch")
def test_auto_times_a_doubtful_accelerator_once_and_keeps_the_faster(monkeypatch, tmp_path):
    def steps(runtime, model, *sizes):
        timed.append(runtime.name)
        assert len(real_steps(runtime, speed._zero_model(64, 1), *sizes)) == 2
        return [1.0, 1.0] if runtime.name == "cpu" else [8.0, 0.5]

    timed, real_steps = [], speed._fastest_steps
    monkeypatch.setenv("SHOAL_HOME", str(tmp_path))
    monkeypatch.setattr(select, "speed_ratio", speed.speed_ratio)
    monkeypatch.setattr(speed, "_TIMING_SECONDS", 0)
    monkeypatch.setattr(speed, "_fastest_steps", steps)
    monkeypatch.setattr(select, "_ACCELERATORS", {"a GPU": ("torch", "cpu", lambda: True)})
    for _ in range(2):
        runtime = select.choose(ComputeOptions(threads=1))
        assert runtime.name == "cpu" and "a GPU is not used, since it has 50% of the CPU's speed" in runtime.reason
    assert timed == ["torch", "cpu"]


@needs("torch")
@pytest.mark.skipif(HAS_GPU, reason="needs a PyTorch that finds no GPU")
@pytest.mark.parametrize(("hardware", "words"), [("an AMD GPU", "ROCm build"), ("an NVIDIA GPU", "CUDA")])
def test_a_card_that_pytorch_cannot_use_gets_a_line_on_what_to_install(hardware, words, tiny, monkeypatch, caplog):
    monkeypatch.setattr(select, "_ACCELERATORS", {hardware: ("torch", "cuda", lambda: True)})
    with caplog.at_level("INFO"), shoal.Engine(tiny):
        (line,) = [each for each in caplog.messages if f"{hardware} is not used" in each]
    assert words in line and "install" in line
