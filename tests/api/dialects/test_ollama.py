import ollama
import pytest

USER = [{"role": "user", "content": "a"}]


@pytest.mark.parametrize(
    "hint",
    [
        {"options": {"top_k": 40.0, "num_predict": 9.0}},
        {"options": {"num_ctx": 131072}},
        {"think": "high"},
        {"think": True},
    ],
)
def test_hints_and_whole_floats_are_taken(tiny_server, script, hint):
    script("ok")
    assert tiny_server.post("/api/chat", messages=USER, stream=False, **hint).json()["message"]["content"] == "ok"
    assert tiny_server.post("/api/generate", prompt="a", raw=True, stream=False, **hint).json()["response"] == "ok"


def test_a_fraction_is_no_integer_and_a_large_num_ctx_makes_no_room(tiny_server):
    assert "top_k" in tiny_server.post("/api/chat", messages=USER, options={"top_k": 40.5}).json()["error"]
    with pytest.raises(ollama.ResponseError, match="1,024"):
        ollama.Client(tiny_server.url).generate("tiny", "a" * 2000, options={"num_ctx": 4096})


def test_a_served_models_name_is_taken_in_any_letter_case(tiny_server):
    assert ollama.Client(tiny_server.url).generate("TINY:Latest", "a", options={"num_predict": 1}).model == "tiny"
