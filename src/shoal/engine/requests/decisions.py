"""From questions to the request that scores their labels, and from its results to probabilities."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np

from shoal._errors import ContextError, RequestError
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.requests.label_scorer import Labels
from shoal.engine.requests.options import Sampling
from shoal.engine.requests.prompts import encode_chat, packed
from shoal.engine.requests.request import Request, check_purpose
from shoal.engine.requests.results import Chunk
from shoal.text.chat.conversation import ChatPrompt, Conversation
from shoal.text.chat.questions import Messages, Question
from shoal.text.pictures.picture import Picture
from shoal.text.pictures.sources import PictureSource
from shoal.text.tokenizers.vocabulary import Vocabulary

_REPLY = "Zq"  # stands for a reply's text, to find what a template puts before that
_TAIL = 128  # characters of a prompt's end, which is all that bears on how a label is tokenised


def decision_request(
    model: LoadedModel, asked: Iterable[tuple[Messages, Question]], image_hosts: Collection[str] = ()
) -> Request:
    """A request with a prompt for each question. `probabilities` reads each one's result."""
    check_purpose(model, "generate")
    vocabulary, labels, pictures = model.vocabulary, list[Labels](), list[list[Picture]]()
    known: dict[PictureSource, Picture] = {}

    def prompts() -> Iterator[list[int]]:
        for messages, question in asked:
            prompt = _up_to_reply(vocabulary, question.asked_of(messages))
            tokens, own_pictures = encode_chat(prompt, model, image_hosts, model.ctx_size, known)
            merged, replies = _tokenise(prompt, question.replies)
            del tokens[len(tokens) - merged :]
            pictures.append(own_pictures)
            labels.append(Labels(replies, _ends(vocabulary, prompt)))
            if (length := len(tokens) + labels[-1].longest) > model.ctx_size:
                raise ContextError(length, model.ctx_size)
            yield tokens

    return Request(packed(prompts(), "input"), Sampling(max_tokens=0), streamed=False, pictures=pictures, labels=labels)


def probabilities(result: Chunk) -> list[float]:
    """For each label, the chance that it is the model's whole reply, given that one of them is."""
    logprobs = np.array(result._label_logprobs)
    weights = np.exp(logprobs - logprobs.max())
    return [float(weight) for weight in weights / weights.sum()]


def _up_to_reply(vocabulary: Vocabulary, messages: Messages) -> ChatPrompt:
    """The prompt up to the first letter of an answer that has no reasoning."""
    reply = {"role": "assistant", "content": _REPLY}
    prompt = Conversation([*messages, reply], continues=True, think=False).prompt(vocabulary)
    text = prompt.escaped_text.removesuffix(_REPLY)
    if not text[-1:].isspace():  # as in "Assistant:", where the space comes with the reply
        past = Conversation([{"role": "user", "content": "?"}, reply], generation_prompt=False).prompt(vocabulary)
        text += " " * (f"{text[-1:]} {_REPLY}" in past.text)
    return replace(prompt, escaped_text=text)


def _tokenise(prompt: ChatPrompt, replies: Sequence[str]) -> tuple[int, list[list[int]]]:
    """How many of the prompt's last tokens merge with a reply, as a space does, and each reply's tokens from there."""
    controls, tail = prompt.controls, prompt.escaped_text[-_TAIL:]
    alone = controls.encode(tail, add_special=False)
    joined = [controls.encode(tail + controls.escape(reply), add_special=False) for reply in replies]
    columns = zip(alone, *(tokens[:-1] for tokens in joined), strict=False)
    shared = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
    return len(alone) - shared, [tokens[shared:] for tokens in joined]


def _ends(vocabulary: Vocabulary, prompt: ChatPrompt) -> list[int]:
    """The end tokens, and any markers or stop strings of one token that close an answer before those."""
    markers = [*prompt.reply.syntax.content_ends, *vocabulary.config.preset.stops]
    ends = {*vocabulary.end_tokens, *(token for token in map(vocabulary.token_id, markers) if token is not None)}
    if not (ends := {token for token in ends if 0 <= token < vocabulary.size}):
        raise RequestError("this model has no end token, so it can't score a whole reply; use a chat model", "model")
    return sorted(ends)
