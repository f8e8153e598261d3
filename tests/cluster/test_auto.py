"""--split auto on real nodes, and what the server and `shoal status` say of it."""

import sys

import pytest

from tests.support import network
from tests.support.models import write_folder
from tests.support.network import Lab, wait_for_stages

pytestmark = pytest.mark.skipif(not network.is_available(), reason="needs iproute2 and network namespaces")


@pytest.mark.slow
def test_auto_measures_a_slow_link_and_says_why_it_takes_replicas(tmp_path):
    with Lab(2) as lab:
        head, worker = lab.hosts
        worker.delay(lab.switch, 0.005)
        client = lab.start_cluster(write_folder(tmp_path / "six", num_hidden_layers=6), "auto")
        ids = [node["id"] for node in wait_for_stages(client, 2)]
        status = client.get("/cluster").json()
        (link,), (placement,) = status["links"], status["placements"]
        assert link["nodes"] == ids and link["delay"] >= 0.005 and link["bandwidth"] > 0
        assert all(node["memory_bandwidth"] > 0 for node in status["nodes"])
        replicas, *others = placement["predictions"]
        assert (placement["split"], replicas["nodes"]) == ("replicas", ids)
        assert {each["split"]: each["one_request"] < 100 for each in others} == {"pipeline": True, "tensor": True}
        assert placement["reason"] in head.process.log()
        drawn = head.run(f"{sys.executable} -m shoal status --host {head.address}")
        print(drawn)
        assert all(text in drawn for text in ("10.77.0.1 - 10.77.0.2: ", "2 replicas should give", "replicas (in use)"))
