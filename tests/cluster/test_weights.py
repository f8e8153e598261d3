"""A real cluster whose head loses its model's file."""

import pytest

from tests.support import network
from tests.support.models import write_folder, write_gguf
from tests.support.network import Lab, nodes, wait_for_stages
from tests.support.serving import wait_until

pytestmark = pytest.mark.skipif(not network.is_available(), reason="needs iproute2 and network namespaces")


@pytest.mark.slow
def test_answers_never_come_from_a_replaced_file_and_a_deleted_one_is_named(tmp_path):
    model, other = (
        write_gguf(tmp_path / f"{seed}.gguf", write_folder(tmp_path / str(seed), seed=seed, num_hidden_layers=4))
        for seed in range(2)
    )
    request = {"prompt": "abc", "n_predict": 20, "temperature": 0, "ignore_eos": True, "n_probs": 3}
    with Lab(3) as lab:
        head, first, second = lab.hosts
        head.serve(model, "--min-nodes", 2, "--split", "pipeline", "--threads", 1)
        first.shoal("join", "--threads", 1)
        client = head.client()

        def answer():
            return client.post("/completion", json=request).json()["completion_probabilities"]

        wait_for_stages(client, 2)
        expected, original = answer(), model.rename(tmp_path / "original")
        other.rename(model)
        second.shoal("join", "--threads", 1)
        wait_until(lambda: len(nodes(client)) == 3, pause=0.2)
        assert answer() == expected and sum(len(node["stages"]) for node in nodes(client)) == 2
        model.unlink()
        first.crash()
        refused = client.post("/completion", json=request)
        assert refused.status_code == client.get("/health").status_code == 503
        assert "move the original back" in refused.json()["error"]["message"]
        original.rename(model)
        wait_until(lambda: client.get("/health").status_code == 200, pause=0.2)
        assert answer() == expected
