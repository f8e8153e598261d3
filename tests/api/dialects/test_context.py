"""Where a prompt starts and an answer ends, and what happens when the context is full."""

import anthropic
import ollama
import openai
import pytest

import shoal
from tests.support.models import CHATML, write_folder, write_tokenizer
from tests.support.serving import serving

BOS = 258
USER = [{"role": "user", "content": "a"}]
LONG = [{"role": "user", "content": "a" * 2000}]


@pytest.fixture(scope="module")
def bos_model(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("models") / "bos", template="{{ bos_token }}" + CHATML, adds_bos=True)


@pytest.fixture(scope="module")
def bos_server(bos_model):
    with serving(bos_model) as served:
        yield served


def claude(served):
    return anthropic.Anthropic(base_url=served.url, api_key="none", max_retries=0).messages


def test_two_turns_with_ollama_s_context_have_one_bos(bos_server, model):
    client = ollama.Client(bos_server.url)
    first = client.generate("bos", "One")
    second = client.generate("bos", "Two", context=first.context)
    assert second.context[: len(first.context)] == first.context
    assert (second.context[0], second.context.count(BOS), model.prompt.count("<|im_start|>user")) == (BOS, 1, 2)


def test_a_bos_that_starts_every_turn_stays(tmp_path, model):
    folder = write_folder(tmp_path / "turns")
    (config := write_tokenizer(folder) / "tokenizer_config.json").write_text(
        config.read_text().replace("<s>", "<|im_start|>")
    )
    with serving(folder) as served:
        client = ollama.Client(served.url)
        client.generate("turns", "Two", context=client.generate("turns", "One").context)
    assert model.prompt.count("<|im_start|>user") == 2


@pytest.mark.parametrize("path", ["/completion", "/v1/completions", "/api/generate"])
def test_a_rendered_chat_gets_no_second_bos(bos_server, model, path):
    rendered = bos_server.post("/apply-template", messages=USER).json()["prompt"]
    for prompt in (rendered, rendered.removeprefix("<s>")):
        assert bos_server.post(path, prompt=prompt, raw=True).is_success
        assert model.prompt == rendered


def test_python_adds_no_second_bos_either(bos_model):
    with shoal.Engine(bos_model) as engine:
        results = engine.generate(["a", "<s>a"], shoal.Sampling(max_tokens=1))
    assert [result.usage.prompt_tokens for result in results] == [2, 2]


@pytest.mark.parametrize("path", ["/completion", "/v1/completions"])
def test_add_special_tokens_leaves_out_bos(bos_server, model, path):
    assert bos_server.post(path, prompt="a", add_special_tokens=False).is_success and model.prompt == "a"


def test_ollama_s_truncate_drops_the_oldest_turns_and_keeps_the_system_message(bos_server, model):
    turns = [{"role": role, "content": f"turn {n} " + "a" * 80} for n in range(20) for role in ("user", "assistant")]
    messages = [{"role": "system", "content": "Be kind."}, *turns, {"role": "user", "content": "Last"}]
    assert "too long" in bos_server.post("/api/chat", messages=messages).json()["error"]
    assert bos_server.post("/api/chat", messages=messages, truncate=True, stream=False).json()["done"]
    assert model.prompt.startswith("<s><|im_start|>system\nBe kind.<|im_end|>\n<|im_start|>user\nturn 1")
    assert "turn 19" in model.prompt and "Last" in model.prompt and "turn 0" not in model.prompt
    assert "too long" in bos_server.post("/api/chat", messages=LONG, truncate=True).json()["error"]


@pytest.mark.parametrize("raw", [False, True])
def test_ollama_s_truncate_drops_the_oldest_of_a_context(bos_server, model, raw):
    body = {"prompt": "Last", "context": [BOS, *b"a" * 900, *b"b" * 200], "raw": raw, "stream": False}
    assert "too long" in bos_server.post("/api/generate", **body).json()["error"]
    assert bos_server.post("/api/generate", **body, truncate=True).json()["response"] == "Yes."
    assert model.prompt.startswith("<s>a") and "b" * 200 in model.prompt and "Last" in model.prompt


@pytest.mark.parametrize(
    ("reply", "stop", "text", "has_stopped"),
    [
        ("One<s>two", "<s>", "One", True),
        ("<s>One", "<s>", "", True),
        ("One\n<|im_start|>user two", "\n<|im_start|>user", "One", True),
        ("One<|im_start|>tool<|im_start|>us", "<|im_start|>user", "Onetoolus", False),
        ("One<|im_start|>two", "start", "Onetwo", False),
        ("<think>a<s>b</think>One<s>two", "<s>", "One", True),
    ],
)
def test_a_stop_string_that_spells_a_special_token_stops_there(agent_server, model, reply, stop, text, has_stopped):
    model.reply = reply
    with claude(agent_server).stream(model="agent", messages=USER, max_tokens=99, stop_sequences=[stop]) as stream:
        message = stream.get_final_message()
    assert (message.content[-1].text, message.stop_sequence) == (text, stop if has_stopped else None)
    chat = agent_server.openai.chat.completions.create(model="agent", messages=USER, stop=stop)
    assert chat.choices[0].message.content == text
    if "<think>" not in reply:
        assert (
            ollama.Client(agent_server.url).generate("agent", "a", raw=True, options={"stop": [stop]}).response == text
        )


def test_an_anthropic_answer_that_fills_the_context_says_so(tiny_server, model):
    model.reply, messages = "a" * 99, [{"role": "user", "content": "a" * 980}]
    room = 1024 - claude(tiny_server).count_tokens(model="tiny", messages=messages).input_tokens
    for limit, reason in ((room, "max_tokens"), (room + 1, "model_context_window_exceeded")):
        assert claude(tiny_server).create(model="tiny", messages=messages, max_tokens=limit).stop_reason == reason
        with claude(tiny_server).stream(model="tiny", messages=messages, max_tokens=limit) as stream:
            assert stream.get_final_message().stop_reason == reason


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_is_too_long_has_openai_s_code(tiny_server, stream):
    client = tiny_server.openai
    for create, prompt in (
        (client.chat.completions.create, {"messages": LONG}),
        (client.completions.create, {"prompt": "a" * 2000}),
        (client.responses.create, {"input": LONG}),
    ):
        with pytest.raises(openai.BadRequestError) as refusal:
            create(model="tiny", stream=stream, **prompt)
        assert refusal.value.code == "context_length_exceeded"


def test_an_error_s_code_is_a_name_in_openai_s_dialect_and_a_status_in_llama_server_s(tiny_server):
    assert (
        tiny_server.post("/chat/completions", model="none", messages=USER).json()["error"]["code"] == "model_not_found"
    )
    error = tiny_server.post("/completion", prompt="a" * 2000).json()["error"]
    assert (error["code"], error["type"]) == (400, "exceed_context_size_error")
