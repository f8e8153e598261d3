"""Real heads and nodes, in network namespaces with no route out."""

import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import network
from tests.support.expected import SMOLLM2
from tests.support.models import write_folder, write_gguf
from tests.support.network import Lab, counter, events, nodes, stream_probabilities, wait_for_stages
from tests.support.serving import serving, wait_until
from tests.support.tiny_models import recorded

pytestmark = pytest.mark.skipif(not network.is_available(), reason="needs iproute2 and network namespaces")
needs_nftables = pytest.mark.skipif(not network.has_tool("nft"), reason="needs nftables")

# The logprobs of the likeliest tokens are printed in full, so they show any change in the logits' bits.
REQUESTS = [
    {"prompt": "ab" * 40 * n + "c", "n_predict": 500, "seed": n, "ignore_eos": True, "n_probs": 3} for n in range(4)
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("cluster") / "six", num_hidden_layers=6)


@pytest.fixture(scope="module")
def model(folder):
    return write_gguf(folder.with_name("six.gguf"), folder, "Q4_0")


@pytest.fixture(scope="module")
def expected(model):
    return answers_of_one_node(model)


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    """A model with recurrent layers, and its answers on a single node."""
    model = recorded.write_gguf(tmp_path_factory.mktemp("cluster") / "hybrid.gguf", "qwen3_5_text")
    return model, answers_of_one_node(model)


def answers_of_one_node(model):
    with serving(model) as served:
        return [stream_probabilities(served.http, request) for request in REQUESTS]


def answers(client, midway=None):
    """Stream all the requests at once. `midway` is called in the middle of the first."""
    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        streams = [pool.submit(stream_probabilities, client, REQUESTS[0], midway)]
        streams += [pool.submit(stream_probabilities, client, request) for request in REQUESTS[1:]]
        return [each.result() for each in streams]


def tokens_once_stalled(client):
    before, tokens = None, counter(client, "generated_tokens")
    while tokens != before:
        time.sleep(0.05)
        before, tokens = tokens, counter(client, "generated_tokens")
    return tokens


def check_survives(client, expected, host, fault, nodes_left):
    """Call `fault` while answers depend on `host`, and check that they end as expected on the `nodes_left`.

    On a busy machine the answers may be complete before this process has read their start. So the host is frozen first,
    and if that leaves no answer stuck, it is thawed for another round.
    """
    processes, has_failed = host.processes(), threading.Event()

    def midway():
        host.freeze(processes)
        if tokens_once_stalled(client) > tokens_at_end - 100:
            return host.thaw()
        fault()
        has_failed.set()
        wait_until(lambda: len(nodes(client)) == nodes_left, 60, pause=0.05)

    for _ in range(20):
        tokens_at_end = counter(client, "generated_tokens") + sum(request["n_predict"] for request in REQUESTS)
        assert answers(client, midway) == expected
        if has_failed.is_set():
            break
    assert has_failed.is_set()
    wait_until(lambda: all(node["stages"][0]["steps"] for node in wait_for_stages(client, nodes_left)), pause=0.05)


@pytest.mark.parametrize(
    ("split", "count", "fetched"),  # `fetched` bounds a worker's part of the model
    [("pipeline", 3, 0.7), ("tensor", 2, 0.9), ("replicas", 2, 1)],
    ids=["pipeline", "tensor", "replicas"],
)
def test_each_split_matches_a_single_node_and_survives_a_node_killed_in_mid_stream(recurrent, split, count, fetched):
    model, expected = recurrent
    with Lab(count) as lab:
        head, *workers = lab.hosts
        head.serve(model, "--min-nodes", count, "--split", split, "--threads", 1)
        workers[0].shoal("join", "--threads", 1)
        for worker in workers[1:]:
            worker.shoal("join", f"{head.address}:7380", "--threads", 1)
        client = head.client()
        placed = wait_for_stages(client, count)
        assert [each["split"] for each in client.get("/cluster").json()["placements"]] == [split]
        assert [node["stages"][0]["rank"] for node in placed] == ([0, 1] if split == "tensor" else [None] * count)
        assert answers(client) == expected
        for node in placed[1:]:
            assert 0 < node["fetched_bytes"] == node["stages"][0]["download_total"] < fetched * model.stat().st_size
        status = head.run(f"{sys.executable} -m shoal status --host {head.address}")
        assert all(text in status for text in (f"{count} nodes", workers[-1].address, "(head)", "of 4", split))
        assert ("→" in status) == (split == "pipeline")
        killed, *others = sorted(workers, key=lambda host: host.address != placed[1]["address"])
        check_survives(client, expected, killed, killed.crash, count - 1)

        survivors = [head, *others]
        processes = [process for host in survivors for process in host.processes()]
        for host in survivors:
            host.process.terminate()
        assert [host.process.wait(60) for host in survivors] == [0] * len(survivors)
        assert not [each for each in processes if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.slow
def test_gemma_4_with_shared_kv_and_per_layer_embeddings_matches_a_single_node_in_a_pipeline(tmp_path):
    model = recorded.write_safetensors(tmp_path / "gemma", "gemma4_e4b")
    expected = answers_of_one_node(model)
    with Lab(2) as lab:
        worker, client = lab.hosts[1], lab.start_cluster(model, "pipeline")
        wait_for_stages(client, 2)
        assert answers(client) == expected
        check_survives(client, expected, worker, worker.crash, 1)


@pytest.mark.slow
def test_a_job_on_a_cluster_that_loses_a_node_writes_the_same_file_as_one_machine(model, tmp_path):
    (tmp_path / "in.txt").write_text("".join(f"row {n}\n" for n in range(100)))
    job = "batch", model, tmp_path / "in.txt", "--seed", 1, "--max-tokens", 200, "--ignore-eos", "--parallel", 4, "-o"
    with Lab(2) as lab:
        head, worker = lab.hosts
        assert head.shoal(*job, tmp_path / "alone.jsonl").wait(120) == 0
        output = tmp_path / "out.jsonl"
        head.shoal(
            *job, output, "--cluster", "--host", head.address, "--min-nodes", 2, "--split", "pipeline", "--threads", 1
        )
        wait_until(lambda: "shoal join" in head.process.log(), 120, pause=0.1)
        worker.shoal("join", "--threads", 1)
        wait_until(lambda: output.exists() and output.stat().st_size, 180)
        worker.crash()
        assert head.process.wait(180) == 0 and "lost node" in head.process.log()
    assert output.read_bytes() == (tmp_path / "alone.jsonl").read_bytes()


@pytest.mark.slow
def test_a_pipeline_of_three_back_ends_gives_transformers_greedy_tokens(smol):
    with Lab(3) as lab:
        head, first, second = lab.hosts
        head.serve(smol, "--min-nodes", 3, "--split", "pipeline", "--threads", 1, "--quant", "none")
        first.shoal("join", "--backend", "openvino", "--device", "CPU", "--threads", 1)
        second.shoal("join", "--backend", "mlx", "--device", "cpu")
        client, cases = head.client(), SMOLLM2["greedy"]
        assert sorted(node["backend"] for node in wait_for_stages(client, 3)) == ["cpu", "mlx", "openvino"]
        body = {"prompt": [case["prompt_tokens"] for case in cases], "n_predict": 32, "temperature": 0}
        assert [each["tokens"] for each in client.post("/completion", json=body).json()] == [c["tokens"] for c in cases]


@pytest.mark.slow
@needs_nftables
def test_streams_survive_a_killed_last_node_and_a_cut_off_one_and_both_come_back(model, expected):
    with Lab(3) as lab:
        workers, client = lab.hosts[1:], lab.start_cluster(model, "pipeline")
        last = next(host for host in workers if host.address == wait_for_stages(client, 3)[2]["address"])
        check_survives(client, expected, last, last.crash, 2)
        last.shoal("join", "--threads", 1)
        while sum(len(node["stages"]) for node in nodes(client)) != 3:  # so that it joins while requests are running
            assert answers(client) == expected
        wait_for_stages(client, 3)
        check_survives(client, expected, workers[0], lambda: (workers[0].block(), workers[0].thaw()), 2)
        workers[0].unblock()
        wait_for_stages(client, 3)
        assert answers(client) == expected


@pytest.mark.slow
@pytest.mark.parametrize("split", ["pipeline", "tensor", "replicas"])
def test_streams_survive_a_frozen_node_and_a_killed_one_and_the_frozen_one_comes_back(model, expected, split):
    with Lab(3) as lab:
        (_, frozen, killed), client = lab.hosts, lab.start_cluster(model, split)
        ranks = [node["stages"][0]["rank"] for node in wait_for_stages(client, 3)]
        assert set(ranks) == ({0, 1, 2} if split == "tensor" else {None})
        check_survives(client, expected, frozen, frozen.freeze, 2)
        check_survives(client, expected, killed, killed.crash, 1)
        frozen.thaw()
        wait_for_stages(client, 2)
        assert answers(client) == expected


@pytest.mark.slow
@needs_nftables
@pytest.mark.parametrize("split", ["pipeline", "tensor"])
def test_streams_survive_a_break_between_two_nodes_that_both_reach_the_head(model, expected, split):
    with Lab(3) as lab:
        (head, first, second), client = lab.hosts, lab.start_cluster(model, split)
        wait_for_stages(client, 3)
        assert answers(client, lambda: first.block(f"ip daddr {second.address}")) == expected
        wait_until(lambda: "can't reach" in head.process.log(), pause=0.1)


@pytest.mark.slow
def test_a_tensor_group_with_tls_survives_the_end_of_the_process_that_runs_the_heads_own_rank(model, expected):
    with Lab(2) as lab:
        head, client = lab.hosts[0], lab.start_cluster(model, "tensor", tls=True)
        wait_for_stages(client, 2)
        actor = next(each for each in head.processes() if "ray::NodeActor" in " ".join(each.cmdline()))
        assert answers(client, actor.kill) == expected
        wait_for_stages(client, 2)
        assert "node 10.77.0.2 can't run" not in head.process.log()


@pytest.mark.slow
def test_replicas_share_the_work_survive_a_lost_node_and_workers_rejoin_a_restarted_head(model, expected):
    with Lab(2) as lab:
        head, worker = lab.hosts
        head.serve(model, "--min-nodes", 2, "--threads", 1)
        worker.shoal("join", "--threads", 1)
        client = head.client()
        assert [node["stages"][0]["layers"] for node in wait_for_stages(client, 2)] == [[0, 6], [0, 6]]

        def both_have_worked():  # on a busy machine, one request may end before the next is sent
            assert answers(client) == expected
            return all(node["stages"][0]["steps"] for node in nodes(client))

        wait_until(both_have_worked)
        head.crash()
        head.serve(model, "--min-nodes", 2, "--threads", 1)
        assert wait_for_stages(client, 2)[1]["fetched_bytes"] == 0  # it still has the weights
        check_survives(client, expected, worker, worker.crash, 1)


@pytest.mark.slow
def test_survivors_that_cannot_hold_the_model_say_so_until_a_node_returns(smol):
    with Lab(2) as lab:
        head, worker = lab.hosts
        head.serve(smol, "--min-nodes", 2, "--memory", "350MB", "--threads", 1)
        worker.shoal("join", "--memory", "350MB", "--threads", 1)
        client, request = head.client(), {"prompt": "Once", "n_predict": 8, "temperature": 0}
        wait_for_stages(client, 2)
        before = client.post("/completion", json=request).json()["content"]
        with client.stream("POST", "/completion", json={"prompt": "a", "ignore_eos": True, "stream": True}) as response:
            stream = events(response)
            next(stream)
            worker.crash()
            assert re.search(r"\d+ MB short; add a node", list(stream)[-1]["error"]["message"])
        assert client.post("/completion", json=request).status_code == client.get("/health").status_code == 503
        worker.shoal("join", "--memory", "350MB", "--threads", 1)
        wait_for_stages(client, 2)
        assert client.post("/completion", json=request).json()["content"] == before


@pytest.mark.slow
@needs_nftables
def test_each_reason_for_not_joining_has_its_own_message(model):
    with Lab(5) as lab:
        head, wrong_token, wrong_token_by_mdns, wrong_address, no_multicast = lab.hosts
        head.serve(model)
        client = head.client()
        wait_for_stages(client, 1)
        no_multicast.block("udp dport 5353")
        wrong = {"SHOAL_CLUSTER_TOKEN": "another token altogether"}
        for process, message in [
            (wrong_token.shoal("join", head.address, **wrong), "has another token"),
            (wrong_token_by_mdns.shoal("join", **wrong), "has another token"),
            (wrong_address.shoal("join", "10.77.0.99:7380"), "can't reach a head at 10.77.0.99:7380"),
            (no_multicast.shoal("join"), "may block multicast"),
        ]:
            assert (process.wait(90), process.log().count("\n"), message in process.log()) == (1, 1, True)
        assert len(nodes(client)) == 1
        # Ray itself refuses too, should a node with the wrong token find its port.
        address = next(part for p in head.processes() for part in p.cmdline() if part.startswith("--gcs-address="))
        script = f"import ray; ray._raylet.GcsClient({address.partition('=')[2]!r}).get_all_node_info(timeout=5)"
        probe = wrong_token.start(sys.executable, "-c", script, env={"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "no"})
        assert (probe.wait(90), "AuthenticationError" in probe.log()) == (1, True)


@pytest.mark.slow
@pytest.mark.skipif(not network.has_tool("tcpdump"), reason="needs tcpdump")
@pytest.mark.parametrize("tls", [False, True])
def test_nothing_is_sent_outside_and_with_tls_no_token_or_step_is_seen(model, expected, tls):
    with Lab(2) as lab:
        head, worker = lab.hosts
        capture = lab.folder / "packets"
        tcpdump = lab.switch.start("tcpdump", "-Z", "root", "-i", "any", "-B", 65536, "-U", "-w", capture)
        wait_until(lambda: "listening" in tcpdump.log())
        client = lab.start_cluster(model, "pipeline", tls=tls)
        wait_for_stages(client, 2)
        assert answers(client) == expected
        time.sleep(65)  # Ray's usage report would first go out after a minute
        tcpdump.terminate()
        tcpdump.wait()
        text = lab.switch.run(f"tcpdump -Z root -nqr {capture} 2>/dev/null")
        targets = set(re.findall(r"> (\d+\.\d+\.\d+\.\d+)", text))
        assert {head.address, worker.address} <= targets <= {head.address, worker.address, "224.0.0.251", "224.0.0.22"}
        assert "10.77.0.254" not in text  # nobody even asked where the gateway is
        assert [each in capture.read_bytes() for each in (network.TOKEN.encode(), b"SpanResult")] == [not tls] * 2


@pytest.mark.slow
def test_by_default_a_cluster_listens_on_loopback_alone_and_makes_its_token(model, expected):
    with Lab(1) as lab:
        (host,) = lab.hosts
        head = host.shoal("serve", model, "--cluster", "--min-nodes", 2, SHOAL_CLUSTER_TOKEN="")
        wait_until(lambda: "shoal join 127.0.0.1:7380" in head.log())
        assert (host.home / "cluster-token").stat().st_mode & 0o777 == 0o600
        host.shoal("join", SHOAL_CLUSTER_TOKEN="")
        client = host.client("127.0.0.1")
        wait_for_stages(client, 2)
        assert answers(client) == expected
        listening = [line.split()[3] for line in host.run("ss -Hltun | cut -d' ' -f2-").splitlines()]
        assert len(listening) > 5
        assert [address for address in listening if "127.0.0.1" not in address] == []
        processes = psutil.Process(head.pid).children(recursive=True)
        head.kill()
        wait_until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in processes))


@pytest.mark.slow
def test_each_node_downloads_only_its_shards_and_none_that_the_head_has(tmp_path):
    folder = write_folder(tmp_path / "sharded", num_hidden_layers=6, sharded=True)
    with serving(folder) as served:
        expected = stream_probabilities(served.http, REQUESTS[1])
    with Lab(2) as lab:
        head, worker = lab.hosts
        script = "from tests.support.hub import *; import pathlib, sys; hub = Hub('10.77.0.254', 80)\n"
        script += (
            "hub.add_folder('team/six', pathlib.Path(sys.argv[1])); print('up', flush=True); threading.Event().wait()"
        )
        hub = lab.switch.start(sys.executable, "-c", script, folder)
        wait_until(lambda: "up" in hub.log())
        env = [{"HF_ENDPOINT": "http://10.77.0.254", "HF_HUB_CACHE": str(host.home / "hub")} for host in lab.hosts]
        head.serve("team/six", "--min-nodes", 2, "--split", "pipeline", **env[0])
        worker.shoal("join", **env[1])
        client = head.client()
        boundary = wait_for_stages(client, 2)[1]["stages"][0]["layers"][0]
        assert stream_probabilities(client, REQUESTS[1]) == expected
        shards = [{path.stem[5:] for path in host.home.glob("hub/*/snapshots/*/*.safetensors")} for host in lab.hosts]
        assert shards == [{"True", *map(str, range(boundary))}, {"False", *map(str, range(boundary, 6))}]


@pytest.mark.slow
def test_a_server_attaches_to_a_ray_cluster_that_is_running(model, expected):
    with Lab(2) as lab:
        head, worker = lab.hosts
        env = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": network.TOKEN, "RAY_USAGE_STATS_ENABLED": "0"}
        # Ray's own command would start the process that probes metadata addresses, so the nodes start as Shoal's do.
        script = "import sys, time; from shoal.cluster.control.bootstrap.ray_process import *\n"
        script += "ray = RayDaemon(sys.argv[1], sys.argv[2], ComputeOptions())\n"
        script += "print(ray.ray_address, flush=True); time.sleep(999)"
        first = head.start(sys.executable, "-c", script, head.address, "", env=env)
        wait_until(first.log)
        address = first.log().strip()
        worker.start(sys.executable, "-c", script, worker.address, address, env=env)
        head.serve(model, "--ray-address", address, "--min-nodes", 2, "--split", "pipeline")
        client = head.client()
        wait_for_stages(client, 2)
        assert answers(client) == expected
