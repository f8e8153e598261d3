"""Faults that other servers have shipped, through a real socket and the openai client."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.expected import SMOLLM2
from tests.support.serving import serving, wait_until


def complete(served, prompt, **options):
    return served.openai.completions.create(model=served.name, prompt=prompt, **options)


def chat(served, content, system=None, **options):
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": content}]
    return served.openai.chat.completions.create(model=served.name, messages=messages, **options)


def concurrently(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def test_many_prompts_with_two_choices_come_back_in_order(tiny_server):
    prompts, options = [f"prompt {number}" for number in range(9)], {"n": 2, "seed": 1, "max_tokens": 8}
    together = complete(tiny_server, prompts, **options)
    alone = [complete(tiny_server, prompt, **options) for prompt in prompts]
    assert [choice.index for choice in together.choices] == list(range(18))
    assert [choice.text for choice in together.choices] == [c.text for each in alone for c in each.choices]
    assert together.usage.total_tokens == sum(each.usage.total_tokens for each in alone)
    assert together.usage.prompt_tokens == 9 * 8


def test_zero_is_a_seed_and_no_seed_varies(smol_server):
    texts = [
        complete(smol_server, "Once", temperature=1.5, seed=seed).choices[0].text for seed in (0, 0, 42, None, None)
    ]
    assert texts[0] == texts[1] and len(set(texts)) == 4


def test_sixteen_requests_at_once_each_equal_their_run_alone(smol_server):
    def ask(number):
        reply = chat(
            smol_server, f"The code word is fish{number}. Repeat it.", seed=number, max_tokens=16, logprobs=True
        )
        return reply.choices[0].model_dump()

    assert concurrently(ask, range(16)) == [ask(number) for number in range(16)]


def test_a_constraint_applies_only_to_its_own_request(smol_server):
    def ask(number):
        extra = {"regex": "[0-9]{30}"} if number == 3 else {}
        return complete(
            smol_server, "Words:", seed=number, max_tokens=40 if extra else 1 + 7 * number, extra_body=extra
        )

    together = [each.choices[0].text for each in concurrently(ask, range(7))]
    assert together == [ask(number).choices[0].text for number in range(7)]
    assert [len(text) == 30 and text.isdigit() for text in together] == [number == 3 for number in range(7)]


def test_requests_that_outgrow_the_kv_cache_all_finish(tiny, tiny_server):
    options = {"seed": 0, "max_tokens": 150, "extra_body": {"ignore_eos": True}}
    prompts = [f"{number}" * 40 for number in range(8)]
    with serving(tiny, kv_tokens=256) as small:
        texts = concurrently(lambda prompt: complete(small, prompt, **options).choices[0].text, prompts)
        assert small.stats.preemptions > 0
    assert texts == [choice.text for choice in complete(tiny_server, prompts, **options).choices]


def test_a_long_prompt_stops_neither_other_streams_nor_health(tiny_server, steps):
    steps.hold()
    stream = complete(tiny_server, "a", max_tokens=100, stream=True, extra_body={"ignore_eos": True})
    wait_until(lambda: steps.seen)
    long = complete(tiny_server, "x" * 1000, max_tokens=1, stream=True, extra_body={"cache_prompt": False})
    assert tiny_server.http.get("/health").json() == {"status": "ok"}
    steps.resume()
    list(long), list(stream)
    with_chunks = [spans for spans in steps.seen if len(spans[-1].tokens) > 20]
    assert len(with_chunks) >= 4 and all(len(spans) == 2 for spans in with_chunks)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["queued", "prefill", "decode"])
def test_a_disconnect_frees_its_work_within_a_step(tiny, steps, stage, stream, caplog):
    def connect(prompt):
        body = json.dumps({"prompt": prompt, "max_tokens": 20, "stream": stream, "ignore_eos": True})
        connection = served.connect()
        connection.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        return connection

    with serving(tiny, parallel=1) as served:
        steps.hold()
        (entry,) = served.registry._entries.values()
        with connect("z" * (900 if stage == "prefill" else 1)):
            wait_until(lambda: steps.seen)
            if stage == "queued":
                with connect("queued"):
                    wait_until(lambda: not entry.runner._loop.inbox.empty())
        # The step in progress is still held, so the cancellations are all that the loop can find after it.
        wait_until(lambda: entry.runner._loop.inbox.qsize() >= (3 if stage == "queued" else 1))
        steps.resume()
        wait_until(lambda: not entry.users)
        assert complete(served, "b", max_tokens=1).choices
        wait_until(lambda: not served.stats.running)
        assert (len(steps.seen), served.stats.pages_held, served.stats.waiting) == (2, 0, 0)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.parametrize("cut", [slice(8, 21), slice(2, 3), slice(13, 40)])
def test_text_ends_just_before_a_stop_string_streamed_or_not(smol_server, cut):
    options = {"temperature": 0, "max_tokens": 24}
    full = chat(smol_server, "Why is the sky blue?", **options).choices[0].message.content
    options["stop"] = ["never said", full[cut]]
    whole = chat(smol_server, "Why is the sky blue?", **options).choices[0]
    chunks = [chunk.choices[0] for chunk in chat(smol_server, "Why is the sky blue?", stream=True, **options)]
    assert whole.message.content == "".join(c.delta.content or "" for c in chunks) == full[: full.index(full[cut])]
    assert whole.finish_reason == chunks[-1].finish_reason == "stop"


def test_characters_split_over_tokens_arrive_whole(tiny_server, script):
    script(text := "é 👩‍👩‍👧 日本\u2028語")
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chat(tiny_server, "a", stream=True)) == text
    with tiny_server.http.stream("POST", "/completion", json={"prompt": "a", "stream": True}) as response:
        events = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data:"))
        assert "".join(event["content"] for event in events) == text


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_longer_than_the_context_is_a_400_with_both_sizes(tiny_server, stream):
    with pytest.raises(openai.BadRequestError, match="1,500 tokens but --ctx-size is 1,024") as caught:
        complete(tiny_server, "a" * 1500, stream=stream)
    assert (caught.value.body["n_prompt_tokens"], caught.value.body["n_ctx"]) == (1500, 1024)


def test_eight_requests_with_one_long_system_prompt_compute_it_once(smol_server):
    system = "You answer questions about the harbour and its boats. " * 40
    usages = [
        r.usage for r in concurrently(lambda number: chat(smol_server, f"{number}?", system, max_tokens=1), range(8))
    ]
    computed = sum(usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens for usage in usages)
    assert usages[0].prompt_tokens > 400 and computed < usages[0].prompt_tokens + 7 * 32


def test_a_chat_has_the_ids_that_transformers_gives(smol_server):
    case = SMOLLM2["greedy"][-1]
    prompt = smol_server.post("/apply-template", messages=case["prompt"]).json()["prompt"]
    assert smol_server.post("/tokenize", content=prompt).json()["tokens"] == case["prompt_tokens"]


def test_two_streamed_tool_calls_have_their_own_indices_and_ids(tiny_server, script):
    script("".join(f'<tool_call>{{"name": "f", "arguments": {{"x": {x}}}}}</tool_call>' for x in (1, 2)))
    chunks = [
        c.choices[0]
        for c in chat(tiny_server, "a", tools=[{"type": "function", "function": {"name": "f"}}], stream=True)
    ]
    deltas = [call for chunk in chunks for call in chunk.delta.tool_calls or []]
    starts = [call for call in deltas if call.id]
    assert [(call.index, call.function.name) for call in starts] == [(0, "f"), (1, "f")] and starts[0].id != starts[
        1
    ].id
    assert ["".join(c.function.arguments for c in deltas if c.index == i) for i in (0, 1)] == ['{"x": 1}', '{"x": 2}']
    assert [chunk.delta.role for chunk in chunks if chunk.delta.role] == ["assistant"]
    assert chunks[-1].finish_reason == "tool_calls"
