"""What an operator reads in the log, and what a client doesn't read in an error."""

import logging

import pytest

from shoal.options import LoadOptions
from shoal.service.registry import Registry
from tests.support import batches
from tests.support.models import write_folder
from tests.support.serving import serving, wait_until
from tests.support.team import team


@pytest.fixture
def logged(caplog):
    """The fields of a response's line."""
    caplog.set_level(logging.DEBUG, "shoal")

    def find(response):
        id = response.headers["x-request-id"]
        return [each.fields for each in caplog.records if getattr(each, "fields", {}).get("id") == id]

    return lambda response: wait_until(lambda: find(response)) or find(response)[0]


def test_a_line_has_the_id_the_key_and_the_cause_and_none_of_the_requests_text(tiny, home, caplog, logged):
    template = "{{ raise_exception(messages[0].content) if 'SECRET' in messages[0].content else messages[0].content }}"
    with team(tiny, chat_template=template) as (ann, _, _):
        named = ann.http.post("/v1/completions", json={"prompt": "SECRET"}, headers={"x-request-id": "mine-1"})
        assert logged(named).items() >= {"id": "mine-1", "key": "ann", "status": 200, "prompt": 6}.items()
        assert " " not in ann.http.get("/v1/models", headers={"x-request-id": "a key=root"}).headers["x-request-id"]
        for path, body, cause in [
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": "SECRET"}]}, {"field": "messages"}),
            ("/v1/completions", {"prompt": "a", "regex": "SECRET("}, {"field": "regex"}),
            ("/v1/completions", {"prompt": "a", "model": "SECRET"}, {"error": "model_not_found"}),
            ("/v1/completions", {"prompt": "SECRET" * 200}, {"error": "context_length_exceeded"}),
            ("/v1/responses", {"input": "a", "metadata": {"SECRET": 1}}, {"field": "metadata"}),
            ("/dashboard/models/unload", {"name": "SECRET"}, {"error": "forbidden"}),
            ("/v1/nothing?SECRET", {}, {"error": "no_such_route"}),
        ]:
            assert logged(ann.post(path, **body)).items() >= cause.items()
        assert logged(ann.http.get("/metrics", headers={"x-api-key": "SECRET"}))["error"] == "unauthorized"
    assert "SECRET" not in "".join(each.getMessage() for each in caplog.records if each.name.startswith("shoal"))


def test_a_failure_in_a_stream_is_logged_with_its_cause(tiny, steps, logged):
    steps.check = lambda spans: 1 / 0
    with serving(tiny) as served:
        line = logged(served.post("/v1/completions", prompt="a", stream=True))
    assert (line["status"], line["outcome"]) == (200, "failed") and "division by zero" in line["cause"]


@pytest.mark.parametrize("is_relative", [False, True])
def test_no_error_shows_a_client_a_path_of_the_server(tmp_path, home, logged, monkeypatch, is_relative):
    model = write_folder(tmp_path / "private folder" / "m")
    monkeypatch.chdir(tmp_path)
    with serving(model.relative_to(tmp_path) if is_relative else model) as served:
        served.post("/dashboard/models/unload", name="m")
        (model / "config.json").write_text("{")
        (home / "responses").mkdir()
        (home / "responses/responses.sqlite").write_text("not a database" * 20)
        replies = [served.post("/v1/completions", prompt="a"), served.post("/api/show", model="m")]
        replies += [served.http.get("/v1/models/m"), served.http.get("/v1/responses/resp_1")]
        texts = [each.text for each in replies] + [
            str(batches.ended(served, batches.start(served, batches.request_line("1"))))
        ]
        assert all("config.json" in each or "responses.sqlite" in each for each in texts)
        assert not any("folder/" in each or "private" in each or str(tmp_path) in each for each in texts)
        assert "private folder" in logged(replies[0])["cause"] and str(home) in logged(replies[3])["cause"]


def test_routes_and_names_are_not_taken_for_paths():
    text = "see /v1/models or /api/tags for org/name, https://host/tmp/x and #/$defs/home/a"
    assert Registry([], LoadOptions()).without_paths(text) == text
