import json

import pytest

GREEDY = {"temperature": 0, "n_predict": 6, "ignore_eos": True}


def events_of(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


@pytest.mark.parametrize("path", ["/completion", "/completions"])
def test_each_form_of_prompt_gets_its_own_shape(tiny_server, path):
    def post(**body):
        return tiny_server.post(path, **GREEDY, **body).json()

    one, other = post(prompt="abc"), post(prompt="xyz")
    assert (one["stop"], one["stop_type"], one["tokens_predicted"], one["tokens_evaluated"]) == (True, "limit", 6, 3)
    assert post(prompt=[97, 98, 99])["tokens"] == post(prompt=[97, "bc"])["tokens"] == one["tokens"]
    many = post(prompt=["abc", [120, "yz"]])
    assert [(each["index"], each["tokens"]) for each in many] == [(0, one["tokens"]), (1, other["tokens"])]
    assert post(prompts=["xyz", "abc"]) == {"results": [other["content"], one["content"]]}


def test_the_stream_has_indices_and_no_done(tiny_server, script):
    script("one two three")
    response = tiny_server.post("/completion", prompt=["a", "b"], stream=True, stop=["o th"], n_probs=2)
    events = events_of(response)
    for index in (0, 1):
        *parts, last = (event for event in events if event["index"] == index)
        assert "".join(part["content"] for part in parts) == "one tw"
        assert (last["stop"], last["stop_type"], last["stopping_word"]) == (True, "word", "o th")
        assert len(parts[0]["completion_probabilities"][0]["top_logprobs"]) == 2


def test_timings_leave_cached_tokens_out_unless_the_cache_is_off(tiny_server):
    runs = [
        tiny_server.post("/completion", prompt="q" * 40, cache_prompt=c, **GREEDY).json() for c in (True, True, False)
    ]
    assert [(run["timings"]["cache_n"], run["timings"]["prompt_n"]) for run in runs] == [(0, 40), (32, 8), (0, 40)]


def test_logit_bias_takes_pairs_objects_and_text(tiny_server):
    def tokens(bias):
        return tiny_server.post("/completion", prompt="a", logit_bias=bias, **GREEDY).json()["tokens"]

    assert tokens([[120, 100]]) == tokens({"120": 100}) == tokens([["x", 100]]) == [120] * 6
    first = tokens([])[0]
    assert first not in tokens([[first, False]]) + tokens({str(first): False})


def test_tokenising_routes_take_and_give_both_names(tiny_server):
    assert tiny_server.post("/tokenize", content="ab").json()["tokens"] == [97, 98]
    pieces = tiny_server.post("/tokenize", prompt="aé", with_pieces=True).json()["tokens"]
    assert [each["piece"] for each in pieces] == ["a", [0xC3], [0xA9]]
    assert len(tiny_server.post("/tokenize", content="<s>", parse_special=False).json()["tokens"]) == 3
    assert tiny_server.post("/detokenize", tokens=[97, 257]).json() == dict.fromkeys(
        ("content", "prompt"), "a<|im_end|>"
    )
    assert tiny_server.http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"
    props, slots = (tiny_server.http.get(path).json() for path in ("/props", "/slots"))
    assert (props["default_generation_settings"]["n_ctx"], props["total_slots"], len(slots)) == (1024, 4, 4)


@pytest.mark.parametrize("path", ["/completion", "/v1/completions", "/v1/chat/completions"])
def test_progress_rises_from_the_cached_tokens_to_the_whole_prompt_and_changes_nothing_else(tiny_server, path):
    def run(text, **more):
        body = {"prompt": text, "messages": [{"role": "user", "content": text}], "stream": True, **GREEDY, **more}
        return events_of(tiny_server.post(path, **body))

    def text_of(events):
        choices = [event.get("choices", [event])[0] for event in events]
        return "".join(each.get("text") or each.get("delta", each).get("content", "") for each in choices)

    run(path + "p" * 100)
    events, plain = run(path + "p" * 700, return_progress=True), run(path + "p" * 700)
    reports = [event["prompt_progress"] for event in events if "prompt_progress" in event]
    processed = [report["processed"] for report in reports]
    assert len(reports) > 3 and processed == sorted(set(processed))
    assert {(report["cache"], report["total"]) for report in reports} == {(processed[0], processed[-1])}
    assert processed[0] >= 96 and processed[-1] > 700 and not text_of(events[: len(reports)])
    assert text_of(events) == text_of(plain) and not any("prompt_progress" in event for event in plain)


def test_a_stream_has_timings_for_each_token_if_asked_and_with_its_usage(tiny_server, script):
    script("abc")
    body = {"prompt": "a", "stream": True, "timings_per_token": True, "stream_options": {"include_usage": True}}
    body["cache_prompt"] = False  # or earlier answers would be drafted
    for path in ("/completion", "/v1/completions"):
        assert [event["timings"]["predicted_n"] for event in events_of(tiny_server.post(path, **body))] == [
            1,
            2,
            3,
            4,
            4,
        ]


@pytest.mark.parametrize("samplers", [["temperature", "Top-P", "dry"], "tpd"])
def test_a_sampler_that_the_list_leaves_out_is_off(tiny_server, samplers):
    def answer(**more):
        return tiny_server.post("/completion", prompt="a", n_predict=20.0, seed=1, ignore_eos=True, **more).json()

    listed = answer(samplers=samplers, top_k=1, repeat_penalty=2, top_p=0.9)
    assert listed["tokens"] == answer(top_p=0.9)["tokens"] != answer(top_k=1)["tokens"]
    expected = {"top_k": 0, "top_p": 0.9, "temperature": 0.8, "repeat_penalty": 1.0, "n_predict": 20, "seed": 1}
    assert expected.items() <= listed["generation_settings"].items()


@pytest.mark.parametrize(
    ("limits", "kept"),
    [
        ({"n_indent": 1}, "a\n\t b\n c\n"),
        ({"n_indent": 2}, "a\n\t b\n "),
        ({"n_indent": 2, "stop": ["c\nX"]}, "a\n\t b\n "),
        ({"t_max_predict_ms": 1e-6}, "a\n"),
    ],
)
def test_line_limits_end_a_completion(tiny_server, script, limits, kept):
    """llama-server keeps the same text for each n_indent."""
    script("a\n\t b\n c\nd")
    answer = tiny_server.post("/completion", prompt="a", **limits).json()
    assert (answer["content"], answer["stop_type"], answer["has_new_line"]) == (kept, "limit", True)


def test_a_chats_tokens_are_counted_as_they_would_be_billed(tiny_server):
    body = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 1}
    counted = tiny_server.post("/v1/chat/completions/input_tokens", **body).json()["input_tokens"]
    assert counted == tiny_server.post("/v1/chat/completions", **body).json()["usage"]["prompt_tokens"]


def test_verbose_shows_the_prompt_that_the_model_read(tiny_server):
    body = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
    shown = tiny_server.post("/v1/chat/completions", **body, verbose=True).json()["__verbose"]["prompt"]
    assert shown == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    assert "__verbose" not in tiny_server.post("/v1/chat/completions", **body).json()


def test_an_answer_that_fills_the_context_is_marked_as_truncated(tiny_server):
    answers = [tiny_server.post("/completion", prompt="t" * size, **GREEDY).json() for size in (1020, 1000)]
    assert [(each["tokens_predicted"], each["truncated"]) for each in answers] == [(4, True), (6, False)]
