"""What a batch says of its failed rows and of its waits, and the dashboard's routes for batches."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from shoal.jobs.server import supervisor, table
from shoal.jobs.store import JobStore
from tests.support.batches import ended, held_loads, listed, request_line, start
from tests.support.serving import serving, wait_until

GOOD = [request_line(f"r{n}", model="tiny", max_tokens=2) for n in range(3)]


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    return tiny, shutil.copytree(tiny, tmp_path_factory.mktemp("models") / "other")


@pytest.fixture(scope="module")
def server(models, home):
    with serving(*models, parallel=2, drafts=False) as served:
        yield served


@pytest.fixture
def served(server, home):
    """Each test ends with no batch left, and deleting them leaves no file."""
    yield server
    for batch in server.openai.batches.list(limit=100).data:
        server.post(f"/v1/batches/{batch.id}/cancel")
        wait_until(lambda id=batch.id: server.http.delete(f"/dashboard/batches/{id}").is_success, pause=0.05)
    assert server.openai.files.list().data == []
    assert {path.name for path in home.glob("jobs/**/*")} <= {"files", "jobs.sqlite"}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home, kernels = tmp_path_factory.mktemp("home"), Path(os.environ["SHOAL_HOME"], "kernels")
    kernels.mkdir(exist_ok=True)
    (home / "kernels").symlink_to(kernels)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHOAL_HOME", str(home))
        yield home


def waits_for(served, id, words):
    wait_until(lambda: words in (served.openai.batches.retrieve(id).waiting or ""), pause=0.02)


def unload(served, name):
    served.post("/api/generate", model=name, keep_alive=0).raise_for_status()
    wait_until(lambda: name not in [runner.name for runner in served.registry.runners()])


@pytest.mark.parametrize(
    ("first", "cause"),
    [
        ("{", "not JSON"),
        (request_line("x", model="tinny"), "'tinny' is not on this server"),
        (request_line("x", "/v1/embeddings", model="other"), "the batch's endpoint is /v1/chat/completions"),
        (request_line(None, model="other"), "needs a custom_id"),
        (request_line("x", temperature="hot"), "temperature"),
    ],
)
def test_a_bad_first_row_fails_alone(served, first, cause):
    batch = ended(served, start(served, first, *GOOD))
    assert (batch["status"], batch["model"], batch["errors"]) == ("completed", "tiny", None)
    assert batch["request_counts"] == {"total": 4, "completed": 3, "failed": 1}
    [found] = batch["causes"]
    assert cause in found["message"] and (found["line"], found["count"]) == (1, 1)


def test_a_first_row_that_would_need_a_download_does_not_choose_the_model(served, hub, monkeypatch):
    monkeypatch.setattr(served.registry.names, "_allow_downloads", True)
    batch = ended(served, start(served, request_line("x", model="some/slip"), *GOOD))
    assert (batch["model"], batch["request_counts"]["completed"]) == ("tiny", 3)


def test_the_first_row_chooses_among_the_servers_models_under_any_of_their_names(served):
    names = ["OTHER", "other:latest", None, "tiny", "tiny", "tiny", "tiny"]
    batch = ended(served, start(served, *(request_line(n + 1, model=name) for n, name in enumerate(names))))
    assert (batch["model"], batch["request_counts"]["completed"]) == ("other", 3)
    assert batch["causes"] == [{"message": "a batch has one model, and this one's is other", "line": 4, "count": 4}]


def test_the_rows_choose_the_endpoint_in_any_encoding(served):
    lines = [request_line(f"r{n}", "completions/", prompt="a", max_tokens=2) for n in range(2)]
    batch = ended(served, start(served, *lines, encoding="utf-16"))
    assert (batch["endpoint"], batch["request_counts"]["completed"]) == ("/v1/completions", 2)


def test_when_every_row_fails_the_causes_are_counted_and_the_batch_is_as_openai_has_it(served):
    long = [request_line(f"r{n}", messages=[{"role": "user", "content": "a" * (9000 + n)}]) for n in range(3)]
    batch = ended(served, start(served, "[]", *long))
    assert [(cause["line"], cause["count"]) for cause in batch["causes"]] == [(2, 3), (1, 1)]
    assert batch["files"] == ["error"]
    plain = served.openai.batches.retrieve(batch["id"])
    assert (plain.status, plain.errors, plain.output_file_id) == ("completed", None, None)
    assert plain.request_counts.model_dump() == {"total": 4, "completed": 0, "failed": 4}
    assert type(plain.created_at) is int and set(plain.model_extra) == {"waiting"}
    with serving() as later:
        assert listed(later, batch["id"]) == batch


def test_a_batch_fails_at_once_if_no_row_names_a_model_of_the_server(served):
    batch = listed(served, start(served, *(request_line(f"r{n}", model="tinny") for n in range(2))))
    assert batch["status"] == "failed" and "'tinny' is not on this server" in batch["errors"]["data"][0]["message"]
    assert batch["request_counts"] == {"total": 2, "completed": 0, "failed": 2}


def test_the_first_rows_can_be_read_whatever_they_hold(served, script):
    script("fish")
    lines = [request_line(f"r{n}\ud800") for n in range(21)]
    id = ended(served, start(served, "{", *lines))["id"]
    rows = served.http.get(f"/dashboard/batches/{id}/rows").json()
    assert rows["output"] == [{"id": f"r{n}\ud800", "text": "fish"} for n in range(20)]
    assert [(row["id"], row["text"][:22]) for row in rows["error"]] == [(None, "line 1: it is not JSON")]


def test_a_batch_says_that_its_model_is_loading_and_can_be_cancelled_meanwhile(served):
    unload(served, "other")
    with held_loads():
        kept, dropped = (start(served, request_line("a", model="other")) for _ in range(2))
        waits_for(served, kept, "other is loading")
        assert served.openai.batches.cancel(dropped).waiting is None
        assert ended(served, dropped)["status"] == "cancelled"
    batch = ended(served, kept)
    assert (batch["request_counts"]["completed"], batch["waiting"]) == (1, None)


def test_a_batch_says_that_it_waits_behind_others_or_for_a_node(served, steps, monkeypatch):
    monkeypatch.setattr(supervisor, "_MAX_RUNNING", 2)
    steps.hold()
    first, _, last = (start(served, "{", *GOOD) for _ in range(3))
    waits_for(served, last, "2 earlier jobs are running")
    wait_until(lambda: listed(served, first)["causes"], pause=0.05)
    assert listed(served, first)["waiting"] is None
    refusal = served.http.delete(f"/dashboard/batches/{first}")
    assert refusal.status_code == 400 and "cancel it first" in refusal.text
    with monkeypatch.context() as patch:
        patch.setattr("shoal.engine.runner.Runner.outage", "a node has left")
        assert listed(served, first)["waiting"] == "a node has left"
    steps.resume()
    assert ended(served, last)["request_counts"]["completed"] == 3


def test_deleting_a_batch_wakes_one_that_waits_for_disk_space(served, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    old = ended(served, start(served, *GOOD))["id"]
    monkeypatch.setattr(supervisor, "_POLL_SECONDS", 600)
    with monkeypatch.context() as patch:
        patch.setattr(JobStore, "save_results", full)
        new = start(served, *GOOD)
        waits_for(served, new, "disk has room")
    served.http.delete(f"/dashboard/batches/{old}").raise_for_status()
    assert ended(served, new)["request_counts"]["completed"] == 3


def test_pages_lose_no_batch_of_the_same_second(served, monkeypatch):
    monkeypatch.setattr(table, "time", SimpleNamespace(time=lambda: 1_800_000_000.5))
    ids, found, page = [start(served) for _ in range(5)], [], {"has_more": True}
    while page["has_more"]:
        before = {"before": found[-1]["created_at"]} if found else {}
        page = served.http.get("/dashboard/batches", params={"limit": 2, **before}).json()
        found += page["data"]
    assert [each["id"] for each in found] == ids[::-1]


def test_an_input_stays_until_its_last_batch_is_deleted(served):
    first = ended(served, start(served, "{", *GOOD))
    second = served.post("/dashboard/batches", input_file_id=first["input_file_id"]).json()
    served.openai.files.delete(first["output_file_id"])
    assert listed(served, first["id"])["files"] == ["error"]
    served.http.delete(f"/dashboard/batches/{first['id']}").raise_for_status()
    assert served.openai.files.retrieve(second["input_file_id"]).filename == "in.jsonl"
    for path in (f"/v1/batches/{first['id']}", f"/v1/files/{first['error_file_id']}"):
        assert served.http.get(path).status_code == 404
