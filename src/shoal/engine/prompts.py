"""Turns conversations into requests: to generate a reply, or to score the labels that answer a question."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from numbers import Integral
from typing import Any

from shoal._errors import ContextError, RequestError
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.request import Baseline, GenerateRequest, ScoreRequest, check_purpose, packed
from shoal.engine.results import Chunk
from shoal.models import maths
from shoal.options import ChatOptions
from shoal.options.sampling import Sampling
from shoal.text.chat.conversation import ChatPrompt, Conversation
from shoal.text.chat.questions import Label, Messages, Question, prompt_up_to_label, tokenise_labels
from shoal.text.picture import Picture
from shoal.text.picture_source import PictureSource
from shoal.text.tokenizers.vocabulary import MAX_COUNTED_TOKENS

# This share of an even chance is added to each label's in a baseline. Otherwise a model that is sure of "other" for a
# hidden text could hardly ever choose it.
_BASELINE_FLOOR = 0.1


def chat_request(
    model: LoadedModel,
    conversation: Conversation,
    base: GenerateRequest,
    image_hosts: Collection[str] = (),
    *,
    limit: int | None = None,
) -> GenerateRequest:
    """The request for a conversation's reply.

    `base` gives the settings. Its prompts, if any, are tokens that go before the conversation's, and its constraint
    applies to a reply that is not a tool call. Tokenising stops soon after `limit` tokens, by default the context's.
    """
    check_purpose(model, "generate")
    prompt = replace(conversation, content_constraint=base.constraint, notes_old_pictures=True).prompt(model.vocabulary)
    tokens, pictures = encode_chat(prompt, model, image_hosts, limit or model.ctx_size)
    # Where BOS comes again in the chat, it marks each turn, as SmolLM2's <|im_start|> does.
    if any(base.prompts) and tokens[:1] == [model.vocabulary.bos] and tokens.count(tokens[0]) == 1:
        del tokens[0]
    return replace(
        base,
        prompts=[list(chain(*base.prompts, tokens))],
        pictures=[pictures],
        constraint=prompt.constraint,
        reply=prompt.reply,
        starts_text=not conversation.continues,
    )


def with_chat_options(conversation: Conversation, options: ChatOptions) -> Conversation:
    """The options beat the conversation's own settings."""
    think = options.effort_or_switch
    variables = {**conversation.variables, **(options.chat_template_kwargs or {})}
    return replace(conversation, think=conversation.think if think is None else think, variables=variables)


def prompt_request(
    model: LoadedModel, prompt: str | list[Any], base: GenerateRequest, chat: ChatOptions
) -> GenerateRequest:
    """The request for a text, token ids or a chat's messages, with the settings of `base`."""
    if isinstance(prompt, str):
        return replace(base, prompts=[model.vocabulary.encode_prompt(prompt, model.ctx_size)], pictures=[()])
    if prompt and isinstance(prompt[0], Mapping):
        return chat_request(model, with_chat_options(Conversation(prompt), chat), base)
    tokens: list[Any] = [int(each) if isinstance(each, Integral) else each for each in prompt]
    return replace(base, prompts=[tokens], pictures=[()])


def as_one_request(base: GenerateRequest, singles: Sequence[GenerateRequest]) -> GenerateRequest:
    """`base` with the prompt of each `prompt_request`."""
    prompts, pictures = [each.prompts[0] for each in singles], [each.pictures[0] for each in singles]
    return replace(base, prompts=prompts, pictures=pictures, starts_text=all(each.starts_text for each in singles))


def decision_request(
    model: LoadedModel, asked: Iterable[tuple[Messages, Question]], image_hosts: Collection[str] = ()
) -> ScoreRequest:
    """A request with a prompt for each question. `probabilities` reads each one's result."""
    check_purpose(model, "generate")
    vocabulary, labels, pictures = model.vocabulary, list[Sequence[Label]](), list[list[Picture]]()
    known: dict[PictureSource, Picture] = {}
    baselines: list[Baseline | None] = []

    def encode(chat: Messages, question: Question) -> tuple[list[int], tuple[Label, ...], list[Picture]]:
        prompt = prompt_up_to_label(vocabulary, chat)
        tokens, own_pictures = encode_chat(prompt, model, image_hosts, model.ctx_size, known)
        tokens[-1:], own_labels = tokenise_labels(vocabulary, prompt, question.labels)
        if (length := len(tokens) + max(len(label.tokens) for label in own_labels)) > model.ctx_size:
            raise ContextError(length, model.ctx_size)
        return tokens, tuple(own_labels), own_pictures

    def prompts() -> Iterator[list[int]]:
        previous = baseline = None  # a job's rows have the same one
        for messages, question in asked:
            chat, hidden = question.added_to(messages)
            tokens, own_labels, own_pictures = encode(chat, question)
            if (hidden, question) != previous:
                previous, baseline = (hidden, question), None
                if hidden:
                    baseline_tokens, baseline_labels, _ = encode(hidden, question)
                    baseline = Baseline(array("i", baseline_tokens), baseline_labels)
            pictures.append(own_pictures)
            labels.append(own_labels)
            baselines.append(baseline)
            yield tokens

    return ScoreRequest(packed(prompts(), "input"), labels, baselines=baselines, pictures=pictures)


def probabilities(result: Chunk) -> list[float]:
    """For each label, the chance that the model names it, over its chance in any baseline. They sum to 1."""
    scores = list(result._label_logprobs)
    if result._baseline_logprobs:
        floor = _BASELINE_FLOOR / len(scores)
        priors = _normalised(result._baseline_logprobs)
        scores = [score - maths.log(prior + floor) for score, prior in zip(scores, priors, strict=True)]
    return _normalised(scores)


def _normalised(logprobs: Sequence[float]) -> list[float]:
    total = maths.log_sum_exp(sorted(logprobs))  # sorted, so that the labels' order changes no bit
    return [maths.exp(logprob - total) for logprob in logprobs]


def encode_chat(
    prompt: ChatPrompt,
    model: LoadedModel,
    image_hosts: Collection[str],
    limit: int,
    known: dict[PictureSource, Picture] | None = None,
) -> tuple[list[int], list[Picture]]:
    """A prompt's tokens and pictures. It decodes and may fetch pictures, so keep it off the model's thread.

    `known` caches the decoded pictures, for prompts that have the same ones.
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


def count_tokens(model: LoadedModel, conversation: Conversation, image_hosts: Collection[str]) -> int:
    """The count is an estimate if it is above both the context and `MAX_COUNTED_TOKENS`."""
    limit = max(model.ctx_size, MAX_COUNTED_TOKENS)
    try:
        request = chat_request(model, conversation, GenerateRequest([], Sampling()), image_hosts, limit=limit)
    except ContextError as error:
        return error.prompt_tokens
    return len(request.prompts[0])


def prompt_room(model: LoadedModel, max_tokens: int | None) -> int:
    """The tokens that a truncated prompt may keep, so that the answer has room too."""
    return model.ctx_size - min(max_tokens or model.ctx_size // 8, model.ctx_size // 2)


def truncated(conversation: Conversation, limit: int, count: Callable[[Conversation], int]) -> Conversation:
    """Drop a conversation's oldest turns, until it has at most `limit` tokens if that is possible.

    System messages, the user's latest message and the last turn stay, and a call is never separated from its result.
    """
    total = count(conversation)
    if total <= limit:
        return conversation
    messages = conversation.messages
    roles = [message["role"] for message in messages]
    question = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
    cuts = [index for index, role in enumerate(roles) if role == ("user" if index <= question else "assistant")]

    def from_cut(cut: int) -> Conversation:
        kept = (i for i, role in enumerate(roles) if i >= cut or i == question or role in ("system", "developer"))
        return replace(conversation, messages=[messages[index] for index in kept])

    # What is dropped grows in steps of a quarter of the limit, so that the turns between two steps share a prefix.
    step = max(limit // 4, 1)
    target = total + (limit - total) // step * step
    first = bisect_left(cuts, True, key=lambda cut: count(from_cut(cut)) <= target)
    return from_cut(cuts[min(first, len(cuts) - 1)]) if cuts else conversation
