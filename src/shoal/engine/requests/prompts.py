"""From a conversation to the tokens and pictures that a model reads."""

from collections.abc import Collection
from dataclasses import replace

from shoal._errors import ContextError, RequestError
from shoal.engine.loaded_model import LoadedModel
from shoal.text.chat.conversation import ChatPrompt
from shoal.text.pictures import Picture


def encode_chat(prompt: ChatPrompt, model: LoadedModel, hosts: Collection[str] = ()) -> tuple[list[int], list[Picture]]:
    """This decodes pictures and may fetch them from `hosts`, so it runs on the caller's thread."""
    spec, vocabulary = model.card.spec.pictures, model.vocabulary
    if not (spec and prompt.pictures):
        return prompt.tokens(vocabulary), []
    marker, pictures = vocabulary.piece(spec.token).decode(), list[Picture]()
    first, *rest = prompt.text.split(marker)
    if len(rest) != len(prompt.pictures):
        raise RequestError(
            f"the prompt has {marker} {len(rest)} times for {len(prompt.pictures)} pictures; leave {marker} out of "
            "the text, and put pictures in the user's messages",
            "messages",
        )
    for field, source in prompt.pictures.items():
        pictures.append(Picture.read(source.read(hosts, field), spec, field, low_detail=source.low_detail))
        if (rows := sum(picture.rows for picture in pictures)) > model.ctx_size:
            raise ContextError(rows, model.ctx_size)
    text = first + "".join(picture.placeholder(marker) + after for picture, after in zip(pictures, rest, strict=True))
    return replace(prompt, text=text).tokens(vocabulary), pictures
