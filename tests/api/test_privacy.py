"""No key sees what another has stored or sent."""

import json
import re

import openai
import pytest
from fastapi.routing import iter_route_contexts

from shoal.service.dialects.openai import response_store
from tests.support import batches, sheets
from tests.support.serving import wait_until
from tests.support.stored import restore_home
from tests.support.team import team

SECRET = "Anns-secret"
CHOICE = {"type": "choice", "instructions": "Which?", "choices": [{"value": "a"}, {"value": "b"}]}


def prompted(text):
    """For each route that runs a prompt on a model that writes text, a body with that text."""
    chat = {"messages": [{"role": "user", "content": text}]}
    ollama = {"stream": False, "options": {"num_predict": 1}}
    return {
        "/v1/chat/completions": chat | {"max_tokens": 1},
        "/v1/completions": {"prompt": text, "max_tokens": 1},
        "/v1/responses": {"input": text, "max_output_tokens": 1},
        "/v1/decisions": {"input": text, "questions": [CHOICE]},
        "/v1/messages": chat | {"max_tokens": 1},
        "/completion": {"prompt": text, "n_predict": 1},
        "/completions": {"prompt": text, "n_predict": 1},
        "/api/chat": chat | ollama,
        "/api/generate": {"prompt": text} | ollama,
    }


def cached_tokens(served, path, body):
    before = served.stats.cached_tokens
    served.post(path, **body).raise_for_status()
    return served.stats.cached_tokens - before


def test_no_route_shows_or_changes_what_another_key_has(tiny, home, monkeypatch):
    """It walks every route, also those that /openapi.json leaves out, with each of ann's ids in each place for one."""
    sheets.survey_in_process(monkeypatch)
    with team(tiny) as (ann, bob, root):
        item = {"id": "msg_1", "role": "user", "content": SECRET}
        response = ann.openai.responses.create(model="tiny", input=[item], max_output_tokens=1, instructions=SECRET)
        batch = batches.ended(ann, batches.start(ann, batches.request_line(SECRET, max_tokens=1), name=SECRET))
        sheet = sheets.upload(ann, f"text\n{SECRET}\n", f"{SECRET}.csv").json()["id"]
        sheets.start(ann, sheet, {"template": "{text}", "max_tokens": 1}).raise_for_status()
        sheets.ended(ann, sheet)
        ids = [response.id, batch["id"], batch["input_file_id"], batch["output_file_id"], sheet]
        lists = "/v1/files", "/v1/batches", "/dashboard/batches", "/dashboard/sheets", f"/v1/responses/{response.id}"
        before = [ann.http.get(path).json() for path in lists]

        routes = {
            (method, each.path_format)
            for each in iter_route_contexts(ann.server._app.routes)
            for method in each.methods
        }
        described = ann.http.get("/openapi.json").json()["paths"]
        assert {(method.upper(), path) for path in described for method in described[path]} < routes
        for other in (bob, root):
            for method, path in sorted(routes - {("GET", "/cluster/events")}):
                for id in ids:
                    url, body = re.sub("{(id|name)}", id, path).replace("{format}", "csv"), None
                    if path.endswith("/start"):
                        body = {"task": {"model": "tiny", "template": "{text}"}}
                    elif path.endswith("/preview"):
                        body = {"header_row": 1}
                    elif method == "POST":
                        body = {"input_file_id": id, "endpoint": "/v1/chat/completions", "previous_response_id": id}
                    content = json.dumps(body) if body else "text\nb\n" if method == "PUT" else None
                    reply = other.http.request(method, url, params={"name": "b.csv"}, content=content)
                    assert reply.status_code < 500 and SECRET not in reply.text, (method, url)
                    assert not any(each in reply.text for each in ids if each != id), (method, url)
                    if "{id}" in path or (method == "POST" and path.endswith("/batches")):
                        assert reply.status_code == 404, (method, url)
                    elif method == "POST" and "responses" in path:
                        assert "is not found" in reply.text, url
                    assert other is root or not re.search('"ann"', reply.text), (method, url)
            for path, id in (("/v1/files", ids[2]), ("/v1/batches", ids[1])):
                assert other.http.get(path, params={"after": id}).status_code == 404
        assert [ann.http.get(path).json() for path in lists] == before and all(SECRET in str(each) for each in before)


def test_two_keys_items_with_one_id_stay_apart(tiny, home):
    with team(tiny) as (ann, bob, root):
        for served, text in ((ann, "Ann's"), (bob, "Bob's")):
            served.post("/v1/responses", input=[{"id": "msg_1", "content": text}], max_output_tokens=1)
        for served, text in ((ann, "Ann's"), (bob, "Bob's")):
            id = served.post("/v1/responses", input=[{"id": "msg_1"}], max_output_tokens=1).json()["id"]
            assert served.openai.responses.input_items.list(id).data[0].content[0].text == text
        assert root.post("/v1/responses", input=[{"id": "msg_1"}]).status_code == 400


def test_one_keys_responses_never_evict_anothers(tiny, home, monkeypatch):
    monkeypatch.setattr(response_store, "MAX_BYTES", 100_000)
    with team(tiny) as (ann, bob, _):

        def create(served, **fields):
            return served.openai.responses.create(model="tiny", input="a", max_output_tokens=1, **fields).id

        anns, bobs = create(ann), [create(bob, text={"padding": "x" * 40_000}) for _ in range(6)]
        assert ann.openai.responses.retrieve(anns) and bob.openai.responses.retrieve(bobs[-1])
        with pytest.raises(openai.NotFoundError):
            bob.openai.responses.retrieve(bobs[0])
        for metadata in ({"a": "x" * 513}, {"x" * 65: "a"}, dict.fromkeys("abcdefghijklmnopq", "a")):
            with pytest.raises(openai.BadRequestError, match="metadata"):
                create(bob, metadata=metadata)
        assert create(bob, metadata=dict.fromkeys([letter * 64 for letter in "abcdefghijklmnop"], "x" * 512))


def test_the_prefix_cache_is_each_keys_own_and_a_request_may_divide_it_or_leave_it_alone(tiny, home):
    with team(tiny) as (ann, bob, _):
        for number, path in enumerate(prompted("")):
            salt = {"cache_salt": path}  # so that routes don't share their templates' first tokens
            body = prompted(f"{number} " * 30)[path] | salt
            tries = [
                (ann, {"cache_prompt": False}, False),
                (ann, {}, False),
                (bob, {}, False),
                (ann, {}, True),
                (bob, {}, True),
                (ann, {"cache_prompt": False}, False),
                (ann, {"cache_salt": path * 2}, False),
                (ann, {"cache_salt": path * 2}, True),
            ]
            assert [cached_tokens(who, path, body | more) > 0 for who, more, _ in tries] == [hit for *_, hit in tries]


def test_every_body_that_runs_on_a_model_takes_the_cache_fields(tiny_server):
    schemas = tiny_server.http.get("/openapi.json").json()["components"]["schemas"].values()
    queued = [each["properties"] for each in schemas if "priority" in each.get("properties", ())]
    assert len(queued) >= 13 and all({"cache_prompt", "cache_salt", "user"} <= each.keys() for each in queued)


@pytest.mark.parametrize("shares", [False, True])
def test_the_disk_cache_is_private_too_unless_keys_share_it(tiny, home, shares):
    body = {"prompt": "abc" * 200, "max_tokens": 1}
    with team(tiny, access={"share_cache": shares}, disk_cache=10**8) as (ann, _, _):
        ann.post("/v1/completions", **body)
        wait_until(lambda: ann.stats.disk_saved_bytes)
    with team(tiny, access={"share_cache": shares}, disk_cache=10**8) as (ann, bob, _):
        assert cached_tokens(bob, "/v1/completions", body) == 592 * shares
        assert cached_tokens(ann, "/v1/completions", body) == 592


def test_only_an_admin_sees_others_use(tiny, home):
    with team(tiny) as (ann, bob, root):
        for served in (ann, bob):
            served.post("/v1/completions", prompt="a", max_tokens=1)
        wait_until(lambda: 'key="bob"' in root.http.get("/metrics").text)
        for served, names in ((ann, {"ann"}), (bob, {"bob"}), (root, {"ann", "bob"})):
            assert set(re.findall('key="(\\w+)"', served.http.get("/metrics").text)) == names
            (model,) = served.http.get("/dashboard/state").json()["models"]
            assert {each["key_name"] for each in model["requests"]} == names


def test_a_home_that_2ccb9b2_filled_under_two_keys_goes_to_them_and_the_rest_to_the_admins(tiny, home):
    restore_home(home)
    with team(tiny) as (ann, bob, root):

        def names(served):
            sheet_list, batch_list = (
                served.http.get(f"/dashboard/{each}").json()["data"] for each in ("sheets", "batches")
            )
            jobs = [each["name"] for each in sheet_list] + [each["metadata"]["name"] for each in batch_list]
            return jobs, sorted(each.filename for each in served.openai.files.list(purpose="batch"))

        assert names(ann) == (["ann.csv"], []) and names(bob) == (["half.jsonl"], ["half.jsonl"])
        assert names(root) == (["draft.csv", "ended.jsonl"], ["ended.jsonl", "unused.jsonl"])
        assert sheets.ended(ann, ann.http.get(sheets.ROUTE).json()["data"][0]["id"])["progress"]["completed"] == 3
        half = batches.ended(bob, bob.openai.batches.list().data[0].id)
        assert len(bob.openai.files.content(half["output_file_id"]).text.splitlines()) == 2
        referring = {"input": [{"id": "msg_1"}], "max_output_tokens": 1}
        assert [each.post("/v1/responses", **referring).status_code for each in (ann, bob, root)] == [400, 400, 200]
