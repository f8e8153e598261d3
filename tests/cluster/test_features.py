"""Adapters, drafts and the disk cache on a real cluster, through a restart and the loss of a node."""

import pytest

from tests.support import network
from tests.support.adapters import write_adapter
from tests.support.models import write_folder
from tests.support.network import Lab, counter, nodes, stream_probabilities, wait_for_stages
from tests.support.serving import serving, wait_until
from tests.support.tiny_models.recorded import write_safetensors

pytestmark = pytest.mark.skipif(not network.is_available(), reason="needs iproute2 and network namespaces")

# Two likely tokens make drafts pay. The logprobs are printed in full, so they show any change in the logits' bits.
REQUEST = {"prompt": [n * n % 251 for n in range(600)], "n_predict": 300, "seed": 1, "ignore_eos": True, "n_probs": 3}
REQUEST |= {"logit_bias": [[97, 14], [98, 12]]}


def answer(client, model, midway=None):
    return stream_probabilities(client, REQUEST | {"model": model}, midway)


@pytest.mark.slow
@pytest.mark.parametrize(("split", "drafter"), [("pipeline", "mtp"), ("tensor", "mtp"), ("replicas", "model")])
def test_adapters_drafts_and_the_disk_cache_keep_one_machines_bits(tmp_path, split, drafter):
    model, names = write_safetensors(tmp_path / "model", "qwen3_5"), ["a", "b"]
    modules = r"^(?!mtp).*layers\.\d+\.mlp\.\w+_proj$"
    adapters = {name: write_adapter(tmp_path / name, model, seed=n, modules=modules) for n, name in enumerate(names)}
    flags = ["--ctx-size", 1024, "--threads", 1, *(f"--lora={name}={path}" for name, path in adapters.items())]
    with serving(model, adapters=adapters, ctx_size=1024, threads=1, drafts=False) as served:
        expected = [answer(served.http, name) for name in names]
    assert expected[0] != expected[1]
    flags += ["--min-nodes", 2, "--split", split, "--disk-cache", "1GB"]
    if drafter == "model":
        flags += ["--draft", model]
    with Lab(2) as lab:
        head, worker = lab.hosts
        head.serve(model, *flags)
        worker.shoal("join", "--threads", 1)
        client = head.client()
        wait_for_stages(client, 2)
        assert [answer(client, name) for name in names] == expected
        assert ("its MTP head drafts" in head.process.log()) == (drafter == "mtp")
        head.process.terminate()
        assert head.process.wait(60) == 0
        assert list(worker.home.glob("prompt-cache/1/*.kv")) or split == "replicas"

        head.serve(model, *flags)
        wait_for_stages(client, 2)
        assert answer(client, "a") == expected[0]
        assert counter(client, "disk_hit_tokens") == 592
        assert answer(client, "b", worker.crash) == expected[1]
        wait_until(lambda: len(nodes(client)) == 1, 60, pause=0.1)
        assert answer(client, "a") == expected[0]


@pytest.mark.slow
def test_an_adapter_is_loaded_into_a_running_pipeline(tmp_path):
    model = write_folder(tmp_path / "model", max_position_embeddings=1024)
    adapter = write_adapter(tmp_path / "adapters/a", model)
    with serving(model, adapters={"a": adapter}, ctx_size=1024, threads=1) as served:
        expected = [answer(served.http, name) for name in ("model", "a")]
    with Lab(2) as lab:
        head, worker = lab.hosts
        flags = "--min-nodes", 2, "--split", "pipeline", "--adapter-dir", adapter.parent
        head.serve(model, "--ctx-size", 1024, "--threads", 1, *flags)
        worker.shoal("join", "--threads", 1)
        wait_for_stages(client := head.client(), 2)

        def load():
            client.post("/v1/load_lora_adapter", json={"lora_name": "a", "lora_path": "a"}).raise_for_status()

        assert [answer(client, "model", load), answer(client, "a")] == expected
