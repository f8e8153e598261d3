import gc
import os
import random
import secrets
from pathlib import Path

os.environ.setdefault(
    "OPENBLAS_NUM_THREADS", "1"
)  # before NumPy loads: its idle threads spin, and take the other workers' cores

import hypothesis
import pytest

from tests.support.models import SMOL, write_folder, write_gguf
from tests.support.platforms import hide_refused_socket_options

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
hide_refused_socket_options()


def pytest_collection_finish():
    """Full collections would walk every test module and library, again and again."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its objects as leaked


@pytest.fixture(scope="session", autouse=True)
def _temporary_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    os.environ["SHOAL_HOME"] = str(home)
    if "PYTEST_XDIST_WORKER" in os.environ:  # the workers compile each kernel once between them
        kernels = tmp_path_factory.getbasetemp().parent / "kernels"
        kernels.mkdir(exist_ok=True)
        (home / "kernels").symlink_to(kernels)
    os.environ["OLLAMA_MODELS"] = str(tmp_path_factory.mktemp("ollama"))
    for name in [name for name in os.environ if name.startswith("SHOAL_")]:
        if name not in ("SHOAL_HOME", "SHOAL_TEST_SEED", "SHOAL_SCREENSHOTS", "SHOAL_DISK_CACHE"):  # the rest set flags
            del os.environ[name]


@pytest.fixture(autouse=True)
def _repeatable_seeds(request, monkeypatch):
    """Requests and jobs with no seed of their own get the same ones in every run. This doesn't reach a subprocess."""
    draws = random.Random(f"{os.environ.get('SHOAL_TEST_SEED', '0')} {request.node.nodeid}")
    monkeypatch.setattr(secrets, "randbits", draws.getrandbits)


@pytest.fixture(autouse=True)
def _no_ray_in_this_process(monkeypatch):
    def refuse(*_, **__):
        pytest.fail("Ray may start only in a namespace with no route out; use tests/support/network.py")

    monkeypatch.setattr("shoal.cluster.control.bootstrap.ray_process.configure", refuse)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def smol():
    from shoal.checkpoints.locate import locate

    return locate(SMOL)


@pytest.fixture(scope="session")
def smol_gguf(smol, tmp_path_factory):
    path = write_gguf(tmp_path_factory.mktemp("models") / "smol-F16.gguf", smol, pre="smollm")
    yield path
    path.unlink()


@pytest.fixture(scope="session")
def smol_server(smol):
    from tests.support.serving import serving

    with serving(SMOL, ctx_size=1024, parallel=16) as served:
        yield served


@pytest.fixture(scope="session")
def tiny_server(tiny):
    from tests.support.serving import serving

    with serving(tiny, parallel=4) as served:
        yield served


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in hub and an empty cache, for this process and its children."""
    from huggingface_hub import constants

    from tests.support.hub import Hub

    with Hub() as server:
        server.cache = tmp_path / "hub"
        for name, value in {"HF_ENDPOINT": server.url, "HF_HUB_CACHE": str(server.cache)}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(server.cache))
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        yield server
        server.shutdown()


@pytest.fixture
def script(monkeypatch):
    """`script(text)` replaces sampling, so that the tiny model generates that text and stops. All else is real."""
    from shoal.backends.sampling.sampler import Sampler
    from tests.support.models import END

    def say(text):
        tokens, starts = [*text.encode(), END], {}

        def sample(self, logits, readout, position, accepted):
            return tokens[position - starts.setdefault((readout.seed, readout.choice), position)]

        monkeypatch.setattr(Sampler, "sample", sample)
        monkeypatch.setattr(Sampler, "sample_rows", lambda *_: {})

    return say


@pytest.fixture
def steps(monkeypatch):
    """Records each step's spans in `seen`, and lets a test pause steps or make them fail.

    After `hold()`, each step waits for one of `permits`, until `resume()`. `check(spans)` runs first, and may raise.
    """
    import threading
    from types import SimpleNamespace

    from shoal.backends.cpu.stage import CpuStage

    control = SimpleNamespace(seen=[], permits=None, check=lambda spans: None)
    forward = CpuStage.forward

    def hold():
        control.permits = threading.Semaphore(0)

    def resume():
        permits, control.permits = control.permits, None
        if permits:
            permits.release(100)

    def watched(self, spans, hidden):
        control.seen.append(spans)
        if permits := control.permits:
            permits.acquire()
        control.check(spans)
        return forward(self, spans, hidden)

    control.hold, control.resume = hold, resume
    monkeypatch.setattr(CpuStage, "forward", watched)
    yield control
    resume()


@pytest.fixture
def prompt_cache(tmp_path, monkeypatch):
    """The disk cache's folder, in a SHOAL_HOME of its own that shares the compiled kernels."""
    home = tmp_path / "home"
    home.mkdir()
    (kernels := Path(os.environ["SHOAL_HOME"]) / "kernels").mkdir(exist_ok=True)
    (home / "kernels").symlink_to(kernels)
    monkeypatch.setenv("SHOAL_HOME", str(home))
    monkeypatch.setattr("shoal.engine.loop._FLUSH_SECONDS", 60)  # on a busy machine, a closing model would drop saves
    monkeypatch.setattr("shoal.backends.disk.tier._CLOSE_SECONDS", 60)
    return home / "prompt-cache" / "1"


@pytest.fixture
def home(prompt_cache):
    """A SHOAL_HOME of the test's own."""
    return prompt_cache.parents[1]
