from pydantic_core import to_jsonable_python

from shoal.cli import monitor
from shoal.cluster.status import ClusterStatus, LinkStatus, NodeStatus, PlacementStatus, Prediction, StageStatus


def drawn(monkeypatch, capsys, cluster):
    monkeypatch.setenv("COLUMNS", "160")
    monkeypatch.setattr(monitor, "_read_objects", lambda *_: iter([cluster]))
    monitor.status()
    return " ".join(capsys.readouterr().out.split())


def node(id, *stages):
    return NodeStatus(
        id, "box", f"10.0.0.{id}", id == "1", "cpu", "cpu", [], 1, 10**9, 10**8, "idle", stages, 0, 1e11, 2e10
    )


def rank(number, share):
    return StageStatus("model", 1, (0, 24), 24, "idle", 0, 0.0, rank=number, share=share)


def test_it_draws_a_tensor_groups_shares_its_links_and_the_predictions(monkeypatch, capsys):
    predictions = [
        Prediction("tensor", ("1", "2"), 24.04, 150.0),
        Prediction("replicas", ("1", "2", "3"), 13.0, 1700.0),
    ]
    cluster = ClusterStatus(
        [node("1", rank(0, 1 / 3)), node("2", rank(1, 2 / 3)), node("3")],
        [LinkStatus(("1", "2"), 3e-5, 1.2e9), LinkStatus(("1", "3"), 5e-3, 1e7), LinkStatus(("2", "3"), None, None)],
        [PlacementStatus("model", "tensor", "a [bold]reason", 32, predictions)],
    )
    output = drawn(monkeypatch, capsys, to_jsonable_python(cluster))
    for text in (
        "33% of layers 0-23 of 24",
        "67% of layers",
        "100 G products/s, 20.0 GB/s",
        "10.0.0.1 - 10.0.0.2: 0.03 ms and 9.6 Gbit/s 10.0.0.1 - 10.0.0.3: 5.00 ms and 80 Mbit/s",
        "10.0.0.2 - 10.0.0.3: down",
        "a [bold]reason",
        "tensor (in use) 2 24.0 150.0 replicas 3 13.0 1,700.0",
    ):
        assert text in output
    assert "→" not in output


def test_it_draws_a_server_that_reports_no_links_or_shares(monkeypatch, capsys):
    old = to_jsonable_python(node("1", rank(None, 1.0)))
    del old["memory_bandwidth"], old["stages"][0]["rank"], old["stages"][0]["share"]
    assert "│ layers 0-23 of 24" in drawn(monkeypatch, capsys, {"nodes": [old]})
