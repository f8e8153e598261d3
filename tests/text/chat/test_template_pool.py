"""A chat template can't take the machine's memory or time."""

import psutil
import pytest

import shoal
from shoal.text.chat import template_pool
from shoal.text.chat.template import check_template, render_source
from tests.support.serving import serving

LOOPS = "{% for i in range(100000) %}{% for j in range(100000) %}{% endfor %}{% endfor %}"
DOUBLING = "{% set n = namespace(s=START) %}{% for i in range(60) %}{% set n.s = STEP %}{% endfor %}{{ n.s }}"
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(autouse=True)
def _short_limit(monkeypatch):
    of = template_pool._Limits.of
    monkeypatch.setattr(template_pool._Limits, "of", lambda task: of(task)._replace(seconds=of(task).seconds - 1.7))


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' * 4000000000 }}",
        "{{ 'a' * 20000000 }}",
        LOOPS,
        "{{ 9 ** (9 ** 9) }}",
        "{{ '%4000000000s' % messages }}",
        DOUBLING.replace("START", "'a'").replace("STEP", "n.s ~ n.s"),
        DOUBLING.replace("START", "[]").replace("STEP", "[n.s, n.s]"),
    ],
)
def test_a_template_that_runs_away_is_stopped_and_the_next_renders(source):
    with pytest.raises(shoal.ShoalError, match="far more time or memory"):
        render_source(source, CHAT, [], {})
    assert render_source("{{ messages[0].content }}", CHAT, [], {}) == "Hi"


def test_compiling_is_limited_too_since_jinja_computes_constants():
    with pytest.raises(shoal.ShoalError, match="far more time or memory"):
        check_template("{{ 'a' * 4000000000 }}")


def test_a_server_refuses_its_chats_and_goes_on_with_plain_prompts(tiny):
    with serving(tiny, chat_template=LOOPS) as served:
        for _ in range(2):
            refusal = served.post("/v1/chat/completions", messages=CHAT)
            assert refusal.status_code == 400 and "--chat-template" in refusal.text
        assert served.post("/v1/completions", prompt="a").is_success


def test_a_large_chat_renders_and_a_worker_that_was_killed_is_replaced():
    text = "\N{FISH}\ud800" + "a" * 30_000_000
    assert render_source("{{ messages[0].content | trim }}!", [{"content": text}], [], {}) == f"{text}!"
    for worker in template_pool._idle:
        psutil.Process(worker.process.pid).kill()
        worker.process.wait()
    assert render_source("{{ 1 + 1 }}", CHAT, [], {}) == "2"
