"""On every route, each known demand is honoured or refused by name, and no hint is refused.

A new field in an installed SDK fails here, until it is declared in its body, listed in `demands.py`, or listed below.
"""

import json

import ollama._types as ollama
import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_count_tokens_params as beta_count_tokens_params
from anthropic.types.beta import message_create_params as beta_create_params
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import input_token_count_params, response_create_params
from typing_extensions import get_type_hints

from shoal.service.dialects.fields import SamplerFields, taken
from shoal.service.endpoints import ENDPOINTS
from tests.support.models import END
from tests.support.sdk_types import example
from tests.support.serving import serving
from tests.support.tiny_models.retrieval import write_retriever

USER = [{"role": "user", "content": "a"}]
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
# For each route that generates: a request, and the text of its answer.
GENERATING = {
    CHAT: ({"messages": USER}, lambda reply: reply["choices"][0]["message"]["content"]),
    "/v1/completions": ({"prompt": "a"}, lambda reply: reply["choices"][0]["text"]),
    RESPONSES: ({"input": "a"}, lambda reply: reply["output"][0]["content"][0]["text"]),
    MESSAGES: ({"messages": USER, "max_tokens": 9}, lambda reply: reply["content"][0]["text"]),
    "/completion": ({"prompt": "a"}, lambda reply: reply["content"]),
    "/api/chat": ({"messages": USER, "stream": False}, lambda reply: reply["message"]["content"]),
    "/api/generate": ({"prompt": "a", "stream": False}, lambda reply: reply["response"]),
}
CHATS = (CHAT, RESPONSES, MESSAGES, "/api/chat", "/api/generate")
COUNTING = {
    f"{CHAT}/input_tokens": {"messages": USER},
    f"{RESPONSES}/input_tokens": {"input": "a"},
    f"{MESSAGES}/count_tokens": {"messages": USER},
    "/apply-template": {"messages": USER},
}
POOLING = {
    "/v1/embeddings": {"input": "a"},
    "/embeddings": {"content": "a"},
    "/api/embed": {"input": "a"},
    "/api/embeddings": {"prompt": "a"},
    "/v1/rerank": {"query": "a", "documents": ["b"]},
}
REQUESTS = {path: body for path, (body, _) in GENERATING.items()} | COUNTING | POOLING
REQUESTS["/infill"] = {"input_prefix": "a", "input_suffix": "b"}

SDK_TYPES = [
    (CHAT, chat_create_params.CompletionCreateParamsStreaming),
    ("/v1/completions", completion_create_params.CompletionCreateParamsStreaming),
    ("/v1/embeddings", embedding_create_params.EmbeddingCreateParams),
    (RESPONSES, response_create_params.ResponseCreateParamsStreaming),
    (f"{RESPONSES}/input_tokens", input_token_count_params.InputTokenCountParams),
    (MESSAGES, message_create_params.MessageCreateParamsStreaming),
    (MESSAGES, beta_create_params.MessageCreateParamsStreaming),
    (f"{MESSAGES}/count_tokens", message_count_tokens_params.MessageCountTokensParams),
    (f"{MESSAGES}/count_tokens", beta_count_tokens_params.MessageCountTokensParams),
    ("/api/chat", ollama.ChatRequest),
    ("/api/generate", ollama.GenerateRequest),
    ("/api/embed", ollama.EmbedRequest),
    ("/api/embeddings", ollama.EmbeddingsRequest),
]
# The SDKs' fields that no body declares, and that don't change what a right answer is.
SDK_HINTS = {
    # Effort, speed and style
    *("service_tier", "speed", "verbosity", "personality", "image", "server_timeout_minutes"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_control", "context_management"),
    # Offers of tools, of other models, and of ways to go on
    *("web_search_options", "max_tool_calls", "mcp_servers", "container", "fallbacks", "resumption"),
    # The provider's accounts, logs and sites
    *("access_programs", "storage_routing", "billing_policy", "fallback_credit_token", "inference_geo", "store"),
    *("user_profile_id", "workspace_id", "betas", "diagnostics"),
    # What only tunes another field, or the framing of a stream
    *("background_options", "stream_options"),
    "options",  # Ollama's, where nothing is sampled
}
# Ollama's options for loading a model, those that tune mirostat or a context shift, and one that Ollama has dropped.
OLLAMA_HINTS = {"numa", "num_ctx", "num_batch", "num_gpu", "main_gpu", "low_vram", "f16_kv", "logits_all", "vocab_only"}
OLLAMA_HINTS |= {"use_mmap", "use_mlock", "embedding_only", "num_thread", "num_keep", "mirostat_tau", "mirostat_eta"}
OLLAMA_HINTS |= {"penalize_newline"}

# From llama-server's tools/server/server-schema.cpp, vLLM's entrypoints/*/protocol.py and Ollama's api/types.go.
# Each has a value that would change the answer, and then one that would not.
GENERATION_DEMANDS = {
    "typical_p": (0.5, 1.0),
    "top_n_sigma": (1.5, -1.0),
    "xtc_probability": (0.5, 0.0),
    "dynatemp_range": (0.5, 0.0),
    "dry_multiplier": (0.8, 0.0),
    "mirostat": (2, 0),
    "adaptive_target": (0.5, -1.0),
    "min_keep": (5, 0),
    "post_sampling_probs": (True, False),
    "lora": ([{"id": 0, "scale": 1}], []),
    "grammar_lazy": (True, False),
    "grammar_triggers": ([{"type": 1, "value": "a"}], []),
    "preserved_tokens": (["<s>"], []),
    "n": (2, 1),
    "n_cmpl": (2, 1),
    "n_probs": (2, 0),
    "n_indent": (2, 0),
    "return_tokens": (True, False),
    "response_fields": (["content"], []),
    "echo": (True, False),
    "logprobs": (True, None),
    "top_logprobs": (2, 0),
    "use_beam_search": (True, False),
    "watermarking": (True, False),
    "length_penalty": (2.0, 1.0),
    "include_stop_str_in_output": (True, False),
    "min_tokens": (2, 0),
    "skip_special_tokens": (False, True),
    "truncate_prompt_tokens": (2, None),
    "prompt_logprobs": (0, None),
    "logprob_token_ids": ([1], None),
    "allowed_token_ids": ([1], None),
    "bad_words": (["a"], []),
    "prompt_embeds": ("AAAA", None),
    "structured_outputs": ({"choice": ["a"]}, None),
    "guided_choice": (["a"], None),
    "mm_processor_kwargs": ({"max_pixels": 9}, {}),
    "media_io_kwargs": ({"image": {"rgba_background_color": [0, 0, 0]}}, {}),
    "return_tokens_as_token_ids": (True, False),
    "return_token_ids": (True, False),
    "return_prompt_text": (True, False),
    "kv_transfer_params": ({"do_remote_decode": True}, None),
    "vllm_xargs": ({"a": 1}, {}),
    "repetition_detection": ({"max_pattern_size": 3}, None),
    "format": ("json", ""),
    "truncate": (True, False),
    "shift": (True, False),
    "tool_choice": ("required", None),
}
PROMPT_DEMANDS = {
    "chat_template": ("{{ messages }}", None),
    "chat_template_kwargs": ({"a": 1}, {}),
    "generation_prompt": ("a", ""),
    "add_special_tokens": (True, False),
    "add_generation_prompt": (False, True),
    "continue_final_message": (True, False),
    "truncate_prompt_tokens": (2, None),
}
REPLY_DEMANDS = {
    "reasoning_format": ("none", "auto"),
    "parse_tool_calls": (False, True),
    "include_reasoning": (False, True),
    "parallel_tool_calls": (False, True),
}
POOLING_DEMANDS = {
    "add_special_tokens": (False, True),
    "padding": ("max_length", "do_not_pad"),
    "embed_dtype": ("float16", "float32"),
    "endianness": ("big", "native"),
    "encoding_format": ("base64", "float"),
    "use_activation": (False, True),
    "truncation_side": ("left", "right"),
    "chat_template_kwargs": ({"instruction": "a"}, {}),
}
SERVER_HINTS = {
    **{
        "n_keep": 4,
        "n_discard": 4,
        "n_cache_reuse": 256,
        "id_slot": 1,
        "sse_ping_interval": 9,
        "backend_sampling": True,
    },
    **{
        "xtc_threshold": 0.1,
        "dynatemp_exponent": 2,
        "dry_base": 1.5,
        "dry_sequence_breakers": ["a"],
        "mirostat_tau": 4,
    },
    **{"speculative.n_max": 4, "reasoning_control": True, "reasoning_budget_message": "a", "t_max_predict_ms": 1e6},
    **{"request_id": "a", "session_id": "a", "stream_interval": 4, "spaces_between_special_tokens": False},
    **{"thinking_token_budget": 9, "documents": [{"text": "a"}], "priority": 3, "reasoning_effort": "unheard-of"},
}


@pytest.fixture(scope="module")
def server(tiny_server, tmp_path_factory):
    """Gives the server whose model suits a route."""
    embedder, reranker = (write_retriever(tmp_path_factory.mktemp(c), c) for c in ("bert", "bert_reranker"))
    with serving(embedder, threads=1) as embeds, serving(reranker, threads=1) as reranks:
        yield lambda path: reranks if "rerank" in path else embeds if path in POOLING else tiny_server


def declared(path):
    (handler,) = (endpoint.handler for endpoint in ENDPOINTS if endpoint.path == path)
    return taken(get_type_hints(handler)["body"])


def send(server, path, fields):
    return server(path).post(path, **REQUESTS[path] | fields)


def is_refused(response, name):
    return response.status_code == 400 and f"{name} is not supported" in response.text


def field_types(request_type):
    if hasattr(request_type, "model_fields"):
        return {name: field.annotation for name, field in request_type.model_fields.items()}
    return get_type_hints(request_type)


@pytest.mark.parametrize(("path", "request_type"), SDK_TYPES)
def test_each_field_of_an_sdk_s_request_is_declared_or_a_hint_or_refused(server, script, path, request_type):
    script("ok")
    # `example` gives a neutral value for the first two, and a count of tokens is not changed by `compaction`.
    values = {"function_call": {"name": "f"}, "modalities": ["audio"], "options": {"mirostat": 2}}
    hints = SDK_HINTS | ({"compaction", "output_format"} if path in COUNTING else set())
    for name, hint in field_types(request_type).items():
        if name not in declared(path):
            response = send(server, path, {name: values.get(name) or example(hint)})
            assert response.is_success if name in hints else is_refused(response, name), (name, response.text)


@pytest.mark.parametrize("path", ["/api/chat", "/api/generate"])
def test_each_of_ollama_s_options_is_declared_or_a_hint_or_refused(server, script, path):
    script("ok")
    for name, hint in (field_types(ollama.Options) | {"cache_salt": str}).items():
        if name not in taken(SamplerFields):
            response = send(server, path, {"options": {name: example(hint)}})
            assert response.is_success if name in OLLAMA_HINTS else is_refused(response, name), (name, response.text)


@pytest.mark.parametrize(
    ("path", "demands"),
    [
        *((path, GENERATION_DEMANDS) for path in (*GENERATING, "/infill")),
        *((path, PROMPT_DEMANDS) for path in (*CHATS, *COUNTING)),
        *((path, REPLY_DEMANDS) for path in CHATS),
        *((path, POOLING_DEMANDS) for path in POOLING),
    ],
)
def test_each_demand_of_another_server_is_declared_or_refused_unless_neutral(server, script, path, demands):
    script("ok")
    undeclared = {name: values for name, values in demands.items() if name not in declared(path)}
    for name, (value, _) in undeclared.items():
        assert is_refused(send(server, path, {name: value}), name), name
    response = send(server, path, {name: neutral for name, (_, neutral) in undeclared.items()})
    assert response.is_success or (path == "/infill" and "input_suffix" in response.text)  # the model has no infill


@pytest.mark.parametrize("path", GENERATING)
def test_no_hint_of_another_server_is_refused(server, script, path):
    script("ok")
    assert GENERATING[path][1](send(server, path, SERVER_HINTS).json()) == "ok"


@pytest.mark.parametrize("path", GENERATING)
@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"logit_bias": {"120": 100}, "n_predict": 3}, "xxx"),
        ({"logit_bias": {"120": 100}, "num_predict": 2}, "xx"),
        ({"logit_bias": {"120": 100}, "max_tokens": 4}, "xxxx"),
        ({"logit_bias": {"120": 100}, "max_completion_tokens": 1}, "x"),
        ({"logit_bias": {"120": 100}, "max_output_tokens": 5}, "xxxxx"),
        ({"regex": "abc"}, "abc"),
        ({"regex": "abc", "stop_sequences": ["c"]}, "ab"),
        ({"regex": "abc", "stop_token_ids": [98]}, "a"),
        ({"grammar": 'root ::= "no"'}, "no"),
        ({"json_schema": {"const": 7}}, "7"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 8}}}}, "8"),
    ],
)
def test_a_limit_a_bias_and_a_constraint_hold_on_every_route(server, path, fields, text):
    forms = [fields, {"options": fields}] if path.startswith("/api/") else [fields]
    assert [GENERATING[path][1](send(server, path, form).json()).strip() for form in forms] == [text] * len(forms)


@pytest.mark.parametrize("path", GENERATING)
def test_ignore_eos_and_cache_salt_hold_on_every_route(server, steps, path):
    long = json.loads(json.dumps(REQUESTS[path]).replace('"a"', json.dumps("a" * 99)))
    starts = []
    for salt in (f"{path} 1", f"{path} 1", f"{path} 2"):
        steps.seen.clear()
        fields = {"cache_salt": salt, "ignore_eos": True, "logit_bias": {str(END): 100}, "max_tokens": 3}
        assert send(server, path, long | fields).is_success
        starts.append(steps.seen[0][0].start)
        assert sum(END in span.tokens[:1] for spans in steps.seen[1:] for span in spans) >= 1
    assert starts[0] == starts[2] == 0 < starts[1]


def test_two_constraints_are_refused_and_neither_is_dropped(server):
    assert "format and regex" in send(server, "/api/chat", {"format": "json", "regex": "a"}).json()["error"]


def test_ollama_s_options_beat_the_fields_beside_them(server):
    reply = send(server, "/api/generate", {"regex": "a", "options": {"regex": "b"}}).json()
    assert reply["response"] == "b"


def test_ollama_s_chat_takes_a_tool_choice(server):
    tool = {
        "type": "function",
        "function": {"name": "f", "parameters": {"type": "object", "additionalProperties": False}},
    }
    fields = {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}
    (call,) = send(server, "/api/chat", fields).json()["message"]["tool_calls"]
    assert call["function"]["name"] == "f"


def test_vllm_s_and_llama_server_s_own_fields_take_effect(agent_server, model):
    model.reply = "<think>Hm.</think>Yes."
    reply = agent_server.post(CHAT, messages=USER, include_reasoning=False).json()
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": "Yes."}
    assert len(agent_server.post("/v1/completions", prompt="a", max_tokens=1, n_cmpl=2).json()["choices"]) == 2
    (first,) = agent_server.post("/completion", prompt="a", n_predict=1, logprobs=3).json()["completion_probabilities"]
    assert len(first["top_logprobs"]) == 3
    assert agent_server.post("/tokenize", prompt="a  <s>", return_token_strs=True).json()["token_strs"] == [
        "a",
        "ĠĠ",
        "<s>",
    ]


def test_documents_reach_a_template_that_shows_them(tiny):
    with serving(tiny, chat_template="{{ documents[0].text if documents }}{{ messages[-1].content }}") as served:
        assert served.post("/apply-template", messages=USER, documents=[{"text": "b"}]).json()["prompt"] == "ba"
