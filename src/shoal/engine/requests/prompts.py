"""From a conversation to the request that generates its reply."""

from array import array
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import chain

from shoal._errors import ContextError, RequestError
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.requests.request import Request, check_purpose
from shoal.text.chat.conversation import ChatPrompt, Conversation
from shoal.text.chat.replies import ReplyFormat
from shoal.text.pictures.picture import Picture
from shoal.text.pictures.sources import PictureSource

MAX_REQUEST_TOKENS = 1 << 23


def packed(prompts: Iterable[Sequence[int]], field: str, n: int = 1) -> "list[array[int]]":
    """A request's prompts, at 4 bytes a token. Pass a generator, which is dropped once they have too many."""
    arrays: list[array[int]] = []
    total = 0
    for prompt in prompts:
        if arrays and total + len(prompt) * n > MAX_REQUEST_TOKENS:
            raise RequestError(
                f"the request's prompts have over {MAX_REQUEST_TOKENS:,} tokens in all; split the request", field
            )
        total += len(prompt) * n
        arrays.append(array("i", prompt))
    return arrays


def chat_request(
    model: LoadedModel,
    conversation: Conversation,
    base: Request,
    image_hosts: Collection[str] = (),
    *,
    limit: int | None = None,
) -> tuple[Request, ReplyFormat]:
    """The request for a conversation's reply, and the format in which to parse that reply.

    `base` gives the settings. Its prompts, if any, are tokens that go before the conversation's, and its constraint
    applies to a reply that is not a tool call. Tokenising stops soon after `limit` tokens, by default the context's.
    """
    check_purpose(model, "generate")
    prompt = replace(conversation, content_constraint=base.constraint).prompt(model.vocabulary)
    tokens, pictures = encode_chat(prompt, model, image_hosts, limit or model.ctx_size)
    request = replace(
        base,
        prompts=[list(chain(*base.prompts, tokens))],
        pictures=[pictures],
        constraint=prompt.constraint,
        reply=prompt.reply,
        starts_text=not conversation.continues,
    )
    return request, prompt.reply


def encode_chat(
    prompt: ChatPrompt,
    model: LoadedModel,
    image_hosts: Collection[str],
    limit: int,
    known: dict[PictureSource, Picture] | None = None,
) -> tuple[list[int], list[Picture]]:
    """A prompt's tokens and pictures. It decodes and may fetch pictures, so keep it off the model's thread.

    Prompts that share `known` read a picture once between them.
    """
    known = {} if known is None else known
    spec, vocabulary = model.card.spec.pictures, model.vocabulary
    if not (spec and prompt.pictures):
        return prompt.tokens(vocabulary, limit), []
    token, pictures = vocabulary.piece(spec.token).decode(), list[Picture]()
    first, *rest = prompt.escaped_text.split(spec.marker or token)
    if len(rest) != len(prompt.pictures):
        raise RequestError(
            f"the chat template shows {len(rest)} of the {len(prompt.pictures)} pictures; "
            "put pictures in the user's messages",
            "messages",
        )
    for field, source in prompt.pictures.items():
        if source not in known:
            known[source] = Picture.read(source.read(image_hosts, field), spec, field, low_detail=source.low_detail)
        pictures.append(known[source])
        if (rows := sum(picture.rows for picture in pictures)) > model.ctx_size:
            raise ContextError(rows, model.ctx_size)
    text = first + "".join(picture.placeholder(token) + after for picture, after in zip(pictures, rest, strict=True))
    return replace(prompt, escaped_text=text).tokens(vocabulary, limit), pictures
