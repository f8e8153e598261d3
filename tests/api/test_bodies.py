import json
import random
import re

import pytest

from shoal.engine import request
from shoal.service import bodies
from shoal.service.callers import Caller
from tests.support.serving import wait_until

LONG = "many a word " * 100_000
CHAT = {"messages": [{"role": "user", "content": LONG}], "max_tokens": 1}


def test_the_parts_of_json_are_counted_outside_strings_wherever_the_scan_is_cut(monkeypatch):
    rng = random.Random(0)
    for _ in range(200):
        monkeypatch.setattr(bodies, "_SCAN_BYTES", rng.randint(1, 9))
        texts = ["".join(rng.choices('\\"[{:,é', k=rng.randrange(6))) for _ in range(rng.randint(1, 4))]
        body = bytearray(json.dumps([{text: [text]} for text in texts]).encode())
        assert bodies._count_parts(body) == (len(texts) - 1, 1 + 3 * len(texts))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"x": [[]] * 300_000}, "objects, fields and lists, and the limit is 262,144"),
        ({"x": [0] * 2_100_000}, "values, and the limit is 2,097,152"),
        (
            {"messages": [{"role": "user", "content": "a"}] * 16_385},
            "16,385 messages and tool calls; send up to 16,384",
        ),
        (CHAT | {"temperature": "hot"}, "temperature is invalid"),
        ({"messages": [{"role": "user", "content": "a"}], "logit_bias": {LONG: 1}}, "logit_bias has over"),
    ],
)
def test_a_large_body_is_refused_by_the_limit_that_it_breaks(tiny_server, body, message):
    response = tiny_server.post("/v1/chat/completions", **body)
    assert response.status_code == 400 and message in response.text


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": LONG}),
        ("/completion", {"prompt": [1, *["many a word "] * 100_000]}),
        ("/v1/chat/completions", CHAT),
        ("/v1/messages", CHAT),
        ("/v1/responses", {"input": LONG}),
        ("/api/generate", {"prompt": LONG, "raw": True, "stream": False}),
    ],
)
def test_a_prompt_far_beyond_the_context_is_refused_from_its_start(tiny_server, path, body):
    response = tiny_server.post(path, model=tiny_server.name, **body)
    estimate = re.search(r"prompt has about ([\d,]+) tokens", response.text)[1].replace(",", "")
    assert response.status_code == 400 and int(estimate) == pytest.approx(len(LONG), rel=0.02)


def test_tokenising_and_counting_go_beyond_the_context_up_to_a_limit(tiny_server):
    def count(text):
        response = tiny_server.post("/v1/messages/count_tokens", messages=[{"role": "user", "content": text}])
        return response.json()["input_tokens"]

    assert count(LONG[:300_001]) == count(LONG[:1]) + 300_000
    assert tiny_server.post("/tokenize", content=LONG[:300_000]).json()["count"] == 300_000
    assert "more than 1,048,576 tokens" in tiny_server.post("/tokenize", content=LONG).text


def test_a_requests_prompts_have_a_limit_in_all(tiny_server, monkeypatch):
    monkeypatch.setattr(request, "MAX_REQUEST_TOKENS", 12)
    assert tiny_server.post("/v1/completions", prompt=["abc"] * 2, n=2, max_tokens=1).status_code == 200
    assert "over 12 tokens in all" in tiny_server.post("/v1/completions", prompt=["abc"] * 3, n=2).text


def test_large_bodies_share_a_budget_that_small_ones_do_not_need(tiny_server, monkeypatch):
    monkeypatch.setattr(bodies, "BUDGET_BYTES", 2_000_000)
    budget = tiny_server.server._app.state.service.account_of(Caller()).bodies
    with tiny_server.connect() as other:
        other.sendall(b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2000000\r\n\r\n" + LONG.encode())
        wait_until(lambda: budget.held == len(LONG))
        refused = tiny_server.post("/tokenize", content="a", unused=LONG)
        assert refused.status_code == 429 and refused.headers["retry-after"]
        assert tiny_server.post("/tokenize", content="a").status_code == 200
    wait_until(lambda: budget.held == 0)
    assert tiny_server.post("/tokenize", content="a", unused=LONG * 2).status_code == 200  # alone, it may have it all
