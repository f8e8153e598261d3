"""A slow grammar holds up only its own request."""

import threading
from concurrent.futures import ThreadPoolExecutor

import shoal
from shoal.text.constraints import matcher
from tests.support.serving import serving

AMBIGUOUS = "root ::= s\ns ::= s s | [a-z] | [a-z] s | s [a-z ]"
GREEDY = {"temperature": 0, "max_tokens": 12}


def test_others_go_on_while_a_mask_is_computed_and_its_answer_is_the_same(tiny, monkeypatch):
    slow, others = (
        shoal.Sampling(regex="[a-m]{12}", **GREEDY),
        [shoal.Sampling(regex="[n-z]{12}", **GREEDY), shoal.Sampling(**GREEDY)],
    )
    began, allowed, compute = threading.Event(), threading.Event(), matcher.Matcher.compute_mask

    def held(self):
        if b"a" <= self._tail[:1] <= b"m":
            began.set()
            assert allowed.wait(60)
        return compute(self)

    with shoal.Engine(tiny) as engine, ThreadPoolExecutor(1) as pool:
        expected = [engine.generate("a", each)[0].tokens for each in (slow, *others)]
        monkeypatch.setattr(matcher.Matcher, "compute_mask", held)
        late = pool.submit(engine.generate, "a", slow)
        assert began.wait(60)
        found = [engine.generate("a", each)[0].tokens for each in others]
        assert not late.done()
        allowed.set()
        assert [late.result()[0].tokens, *found] == expected


def test_a_grammar_that_is_too_slow_fails_its_own_request(tiny, monkeypatch):
    monkeypatch.setattr(matcher, "_TOKEN_SECONDS", 0.001)
    monkeypatch.setattr(matcher, "_SPARE_SECONDS", 0.1)
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "ab" * 400}]
    with serving(tiny) as served:
        for path, body in [
            ("/completion", {"prompt": "a", "logit_bias": {"257": False}}),
            ("/v1/chat/completions", {"messages": chat, "continue_final_message": True}),
        ]:
            error = served.post(path, grammar=AMBIGUOUS, **body).json()["error"]
            assert error["code"] in (400, "slow_grammar") and error["param"] == "grammar"
            assert "too slow" in error["message"]
        assert served.post("/completion", prompt="a", grammar=AMBIGUOUS, n_predict=3).is_success
