"""Every endpoint of the dialects, by its path."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from shoal.service.dialects import anthropic, embeddings, llamacpp, ollama, ollama_models, rerank, vllm
from shoal.service.dialects.openai import chat, completions, decisions, models, responses


@dataclass(frozen=True)
class Endpoint:
    """A handler takes any of these parameters: `body`, `call`, `registry`, and those of its path and query."""

    method: Literal["GET", "POST", "DELETE"]
    path: str
    handler: Callable[..., Any]
    aliases: Sequence[str] = ()  # other paths, which /openapi.json leaves out


def _openai(method: Literal["GET", "POST", "DELETE"], path: str, handler: Callable[..., Any]) -> Endpoint:
    """llama-server serves these without /v1 too."""
    return Endpoint(method, f"/v1{path}", handler, [path])


ENDPOINTS = (
    _openai("POST", "/chat/completions", chat.chat),
    _openai("POST", "/chat/completions/input_tokens", llamacpp.count_input_tokens),
    Endpoint("POST", "/v1/completions", completions.complete),
    _openai("POST", "/responses", responses.create_response),
    _openai("POST", "/responses/input_tokens", responses.count_input_tokens),
    _openai("GET", "/responses/{id}", responses.retrieve_response),
    _openai("DELETE", "/responses/{id}", responses.delete_response),
    _openai("GET", "/responses/{id}/input_items", responses.list_input_items),
    _openai("POST", "/decisions", decisions.create_decision),
    _openai("GET", "/models", models.list_models),
    Endpoint("GET", "/v1/models/{name:path}", models.get_model),
    Endpoint("POST", "/v1/embeddings", embeddings.embeddings),
    Endpoint("POST", "/v1/rerank", rerank.rerank, ["/v2/rerank", "/v1/reranking"]),
    # Anthropic's
    Endpoint("POST", "/v1/messages", anthropic.create_message),
    Endpoint("POST", "/v1/messages/count_tokens", anthropic.count_input_tokens),
    # llama-server's
    Endpoint("POST", "/completion", llamacpp.complete),
    Endpoint("POST", "/completions", llamacpp.complete),
    Endpoint("POST", "/infill", llamacpp.infill),
    Endpoint("POST", "/tokenize", llamacpp.tokenize),
    Endpoint("POST", "/detokenize", llamacpp.detokenize),
    Endpoint("POST", "/apply-template", llamacpp.apply_template),
    Endpoint("POST", "/embeddings", embeddings.native_embeddings, ["/embedding"]),
    Endpoint("POST", "/rerank", rerank.rerank, ["/reranking"]),
    Endpoint("GET", "/tokenizer_info", llamacpp.tokenizer_info),
    Endpoint("GET", "/props", llamacpp.props),
    Endpoint("GET", "/slots", llamacpp.slots),
    # vLLM's
    Endpoint("POST", "/v1/load_lora_adapter", vllm.load_lora_adapter),
    Endpoint("POST", "/v1/unload_lora_adapter", vllm.unload_lora_adapter),
    Endpoint("POST", "/reset_prefix_cache", vllm.reset_prefix_cache),
    # Ollama's
    Endpoint("POST", "/api/chat", ollama.chat),
    Endpoint("POST", "/api/generate", ollama.generate),
    Endpoint("POST", "/api/embed", embeddings.embed),
    Endpoint("POST", "/api/embeddings", embeddings.older_embed),
    Endpoint("POST", "/api/show", ollama.show),
    Endpoint("POST", "/api/pull", ollama_models.pull),
    Endpoint("DELETE", "/api/delete", ollama_models.delete),
    Endpoint("GET", "/api/tags", ollama.tags),
    Endpoint("GET", "/api/ps", ollama.ps),
    Endpoint("GET", "/api/version", ollama.version),
)
