import logging
import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families

from shoal.engine import results
from shoal.service import bodies
from tests.support.serving import serving, wait_until

USER = [{"role": "user", "content": "a"}]
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
UNENFORCEABLE = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"not": {"type": "string"}}}}


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        (CHAT, {}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "boss", "content": "a"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages[0].content[0].type"),
        (CHAT, {"messages": USER, "temperature": "hot"}, "temperature"),
        (CHAT, {"messages": USER, "top_p": 1.5}, "top_p"),
        (CHAT, {"messages": USER, "max_tokens": -5}, "max_tokens"),
        (CHAT, {"messages": USER, "top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"messages": USER, "logit_bias": {"999": 1}}, "logit_bias"),
        (CHAT, {"messages": USER, "tool_choice": "required"}, "tool_choice"),
        (CHAT, {"messages": USER, "response_format": UNENFORCEABLE}, "response_format"),
        (CHAT, {"messages": USER, "json_schema": {"enum": ["x" * 300_000]}}, "json_schema"),
        (CHAT, {"messages": USER, "modalities": ["audio"]}, "modalities"),
        (COMPLETE, {"prompt": 5}, "prompt"),
        (COMPLETE, {"prompt": ""}, "prompt"),
        (COMPLETE, {"prompt": [[1, 260]]}, "prompt"),
        (COMPLETE, {"prompt": ["a"] * 200, "n": 100}, "prompt"),
        (COMPLETE, {"prompt": "a", "seed": 2**70}, "seed"),
        (COMPLETE, {"prompt": "a", "suffix": "b"}, "suffix"),
        ("/completion", {"prompts": []}, "prompts"),
        ("/completion", {"prompt": "a", "n_predict": "many"}, "n_predict"),
        ("/completion", {"prompt": "a", "mirostat": 2}, "mirostat"),
        ("/completion", {"prompt": "a", "grammar": "root ::= ("}, "grammar"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/v1/responses", {"input": "a", "previous_response_id": "resp_1"}, "previous_response_id"),
    ],
)
def test_a_bad_request_gets_a_400_that_names_the_field(tiny_server, path, body, field):
    response = tiny_server.post(path, **body)
    error = response.json()["error"]
    code = "invalid_request" if path.startswith("/v1/") else 400
    assert (response.status_code, error["code"], error["param"]) == (400, code, field)
    assert field in error["message"]


def test_an_option_whose_value_changes_nothing_is_accepted(tiny_server):
    neutral = {"mirostat": 0, "typical_p": 1.0, "store": False, "seed": None, "user": "ann", "top_k": -1}
    assert tiny_server.post(CHAT, messages=USER, max_tokens=1, model="gpt-4o", **neutral).json()["model"] == "tiny"


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}', b'{"a":' * 100_000]
)
def test_a_body_that_is_not_a_json_object_is_a_400(tiny_server, body):
    assert tiny_server.http.post(COMPLETE, content=body).status_code == 400


def test_json_is_read_whatever_its_content_type(tiny_server):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert tiny_server.http.post("/tokenize", content=b'{"content": "a"}', headers=form).json()["tokens"] == [97]


def test_a_body_over_the_limit_is_a_413_declared_or_not(tiny_server, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_BODY_BYTES", 1000)
    for content in (b" " * 2000, iter([b" " * 600] * 2)):
        assert tiny_server.http.post(COMPLETE, content=content).status_code == 413


def test_a_full_queue_is_a_429_with_retry_after(tiny, steps):
    with serving(tiny, parallel=1, max_queue=1) as served:
        steps.hold()
        streams = [served.openai.completions.create(model="tiny", prompt="a", stream=True) for _ in range(2)]
        refused = served.post(COMPLETE, prompt="a")
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        steps.resume()
        assert all(list(stream) for stream in streams)
        wait_until(lambda: served.post(COMPLETE, prompt="a").status_code == 200)


def test_a_client_that_stops_reading_is_paused_and_holds_up_nobody(tiny, monkeypatch):
    monkeypatch.setattr(results, "MAX_UNREAD_CHUNKS", 64)
    body = '{"prompt": "a", "n": 128, "max_tokens": 1000, "ignore_eos": true, "stream": true, "logprobs": 20}'
    with serving(tiny, parallel=4) as served, socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", int(served.url.rpartition(":")[2])))
        connection.sendall(
            f"POST {COMPLETE} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        history = []

        def has_stalled():
            history.append(served.stats.generated_tokens)
            return len(history) > 100 and history[-100] == history[-1] > 0

        wait_until(has_stalled)
        assert history[-1] < 30_000
        assert served.post(COMPLETE, prompt=["b"] * 8).status_code == 200


def test_the_key_is_needed_everywhere_but_health(tiny):
    with serving(tiny, access={"api_key": "sesame"}) as served:

        def status(path, **headers):
            return served.http.get(path, headers=headers).status_code

        assert [status(path) for path in ("/health", "/v1/models", "/metrics", "/api/tags", "/openapi.json")] == [
            200
        ] + [401] * 4
        assert status("/props", Authorization="Bearer sesame") == status("/props", **{"x-api-key": "sesame"}) == 200
        assert status("/props", Authorization="Bearer sesam") == status("/props", Authorization=b"Bearer \xe9") == 401


def test_pages_of_other_origins_are_refused_unless_allowed(tiny, tiny_server):
    def status(served, **headers):
        return served.http.post("/tokenize", json={"content": "a"}, headers=headers).status_code

    assert status(tiny_server, Origin=tiny_server.url) == status(tiny_server, Host="localhost:1") == 200
    for headers in (
        {"Origin": "https://site.example"},
        {"Origin": "null"},
        {"Host": "site.example", "Origin": "http://site.example"},
    ):
        assert status(tiny_server, **headers) == 403
    with serving(tiny, access={"allow_origin": ["https://site.example"], "allow_host": ["llm.example"]}) as served:
        assert status(served, Origin="https://site.example", Host="llm.example") == 200
        asking = {"Origin": "https://site.example", "Access-Control-Request-Method": "POST"}
        assert (
            served.http.options(CHAT, headers=asking).headers["access-control-allow-origin"] == "https://site.example"
        )


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site", "Referer": "http://127.0.0.1:1/"}, 403),
        ({"Referer": "https://site.example/page"}, 403),
        ({"User-Agent": "Mozilla/5.0"}, 403),  # all that is left, from a page with no referrer to a LAN's address
        ({"User-Agent": "Mozilla/5.0", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"User-Agent": "Mozilla/5.0", "Sec-Fetch-Site": "none"}, 200),
        ({"Sec-Fetch-Site": "cross-site", "Referer": "https://allowed.example/page"}, 200),
    ],
)
def test_no_get_from_another_site_loads_a_model(tiny, headers, status):
    with serving(tiny, access={"allow_origin": ["https://allowed.example"]}) as served:
        assert all(served.http.get(path, headers=headers).is_success for path in ("/", "/v1/models", "/props"))
        served.post("/dashboard/models/unload", name="tiny")
        for path in ("/props", "/slots", "/tokenizer_info"):
            assert served.http.get(f"{path}?model=tiny", headers=headers).status_code == status
        assert bool(served.registry.runners() or served.registry.loading()) == (status == 200)


def test_metrics_and_one_log_line_count_a_request_without_its_text(tiny, caplog):
    with serving(tiny) as served, caplog.at_level(logging.INFO, "shoal.requests"):
        for _ in range(2):
            served.post(COMPLETE, prompt="secret " * 5, max_tokens=3, ignore_eos=True)
        wait_until(lambda: not served.stats.running)
        families = text_string_to_metric_families(served.http.get("/metrics").text)
        values = {s.name.removeprefix("shoal_"): s.value for family in families for s in family.samples}
    wanted = {
        "prompt_tokens_total": 70,
        "prefix_hit_tokens_total": 32,
        "generated_tokens_total": 6,
        "kv_used_tokens": 0,
    }
    assert values.items() >= (wanted | {"time_to_first_token_seconds_count": 2, "requests_waiting": 0}).items()
    lines = [record.getMessage() for record in caplog.records if record.name == "shoal.requests"]
    assert len(lines) == 2 and lines[1].endswith("model=tiny prompt=35 cached=32 generated=3")
    assert "secret" not in caplog.text
