"""The routes that tokenise, which lm-eval expects too, and those that render and count a chat."""

from functools import cache
from typing import Any

from pydantic import AliasChoices, Field
from starlette.responses import Response

from shoal._errors import ContextError, RequestError
from shoal.api.dialects.fields import Body, FailFastList
from shoal.api.dialects.openai.chat import ChatFields
from shoal.api.dialects.prompt_length import count_tokens
from shoal.api.middleware import MAX_BODY_BYTES
from shoal.api.service import ServiceDep, new_router
from shoal.api.streaming import JsonResponse
from shoal.text.tokenizers.bounded import MAX_COUNTED_TOKENS
from shoal.text.tokenizers.vocabulary import check_tokens

router = new_router()


class Tokenize(Body):
    model: str | None = None
    content: str = Field(validation_alias=AliasChoices("content", "prompt"))
    add_special: bool = Field(default=False, validation_alias=AliasChoices("add_special", "add_special_tokens"))
    parse_special: bool = True
    with_pieces: bool = False


@router.post("/tokenize")
async def tokenize(body: Tokenize, service: ServiceDep) -> Response:
    model = (await service.load(body.model)).runner.model

    @cache
    def with_piece(token: int) -> dict[str, Any]:
        piece = model.vocabulary.piece(token)
        try:
            return {"id": token, "piece": piece.decode()}
        except UnicodeDecodeError:
            return {"id": token, "piece": list(piece)}

    def respond() -> Response:
        limit = max(model.ctx_size, MAX_COUNTED_TOKENS)
        too_long = RequestError(f"content has more than {limit:,} tokens; split it", "content")
        try:
            tokens = model.vocabulary.encode_within(
                body.content, limit, add_special=body.add_special, parse_special=body.parse_special
            )
        except ContextError:
            raise too_long from None
        if len(tokens) > limit:
            raise too_long
        listed = [with_piece(token) for token in tokens] if body.with_pieces else tokens
        return JsonResponse({"tokens": listed, "count": len(tokens), "max_model_len": model.ctx_size})

    return await service.prepare(respond)


class Detokenize(Body):
    model: str | None = None
    tokens: FailFastList[int]


@router.post("/detokenize")
async def detokenize(body: Detokenize, service: ServiceDep) -> Response:
    model = (await service.load(body.model)).runner.model

    def respond() -> Response:
        check_tokens(body.tokens, model.card.spec.vocabulary, "tokens")
        if sum(len(model.vocabulary.piece(token)) for token in body.tokens) > MAX_BODY_BYTES:
            raise RequestError(f"tokens spell more than {MAX_BODY_BYTES:,} bytes; split them", "tokens")
        return JsonResponse(dict.fromkeys(("content", "prompt"), model.vocabulary.decode(body.tokens)))

    return await service.prepare(respond)


@router.post("/apply-template")
async def apply_template(body: ChatFields, service: ServiceDep) -> Response:
    vocabulary = (await service.load(body.model)).runner.model.vocabulary
    return await service.prepare(lambda: JsonResponse({"prompt": body.conversation().prompt(vocabulary).text}))


@router.post("/v1/chat/completions/input_tokens")
@router.post("/chat/completions/input_tokens", include_in_schema=False)
async def count_input_tokens(body: ChatFields, service: ServiceDep) -> Response:
    model = (await service.load(body.model)).runner.model
    count = await service.prepare(lambda: count_tokens(model, body.conversation(), service.image_hosts))
    return JsonResponse({"object": "response.input_tokens", "input_tokens": count})
