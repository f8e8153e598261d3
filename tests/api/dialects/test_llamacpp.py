import json

import pytest

GREEDY = {"temperature": 0, "n_predict": 6, "ignore_eos": True}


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
    events = [json.loads(line.removeprefix("data: ")) for line in response.text.splitlines() if line]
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
