"""A question with a fixed set of labels for answers: the prompt that asks it, and the tokens that score each label."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile, zip_longest
from typing import Any, Literal
from weakref import WeakKeyDictionary

from shoal._errors import RequestError
from shoal.text.chat.conversation import ChatPrompt, Conversation
from shoal.text.chat.tools import to_json
from shoal.text.tokenizers.vocabulary import Vocabulary

_MAX_LABELS = 255
_MAX_LABEL_LENGTH = 1024
_SHORT = 1000  # characters

Messages = Sequence[Mapping[str, Any]]
Parts = list[dict[str, Any]]

PROMPT_VERSION = 2  # a job that is half done keeps the version that it began with
_HIDDEN_INPUT = "[the text is hidden]"
_TAIL_CHARACTERS = 128  # only this much of a prompt's end affects how a label is tokenised

# Each token that has a quote, with its text, in the texts' order.
_tokens_with_quotes: WeakKeyDictionary[Vocabulary, list[tuple[bytes, int]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Question:
    labels: Sequence[str]
    instructions: str | Parts = ""  # a message's content
    descriptions: Sequence[str] = ()  # of the labels, where they have one
    kind: Literal["choice", "predicate", "score"] = "choice"  # only a choice's labels have no order of their own
    version: int = PROMPT_VERSION

    def __post_init__(self) -> None:
        labels = self.labels
        if isinstance(labels, str) or not all(isinstance(label, str) for label in labels):
            raise RequestError('choices must be a list of texts, such as ["yes", "no"]', "choices")
        if not 2 <= len(labels) <= _MAX_LABELS:
            raise RequestError(f"a question takes 2 to {_MAX_LABELS} choices, and this has {len(labels):,}", "choices")
        if not all(label.strip() for label in labels):
            raise RequestError('a choice is blank; give it a name, such as "none"', "choices")
        if max(map(len, labels)) > _MAX_LABEL_LENGTH:
            raise RequestError(f"a choice has over {_MAX_LABEL_LENGTH:,} characters; give it a short name", "choices")
        label, count = Counter(labels).most_common(1)[0]
        if count > 1:
            raise RequestError(f"the choice {label!r:.80} is given {count} times; give each once", "choices")

    def added_to(self, messages: Messages) -> tuple[Messages, Messages | None]:
        """The messages with the question and the start of its answer, and a *baseline*: the same with the input hidden.

        A label's score in the baseline comes from its spelling and its place in the list. Only a choice has one.
        """
        ends_with_user = bool(messages) and messages[-1].get("role") == "user"
        *earlier, last = messages if ends_with_user else [*messages, {"role": "user"}]
        system = [message for message in earlier if message.get("role") in ("system", "developer")]
        given = _parts(last.get("content"))
        is_alone = ends_with_user and len(system) == len(earlier) and self.kind != "predicate"
        arrange = self._around if self.version > 1 else self._around_in_version_1
        before, after = arrange(_length(given) if is_alone else math.inf)
        # Without the start of an answer, a small model tries to write a sentence.
        answer = {"role": "assistant", "content": "The answer is" if self.version > 1 else "Label:"}

        def chat(history: Messages, parts: Parts) -> Messages:
            content = [part for each in (before, parts, after) if each for part in (_text(""), *each)][1:]
            return [*history, {**last, "content": content}, answer]

        is_text = all(_length(_parts(each)) < math.inf for each in (after, *(m.get("content") for m in system)))
        has_baseline = self.kind == "choice" and self.version > 1 and is_text
        return chat(earlier, given), chat(system, [_text(_HIDDEN_INPUT)]) if has_baseline else None

    def _around(self, input_length: float) -> tuple[Parts, Parts]:
        """What goes before an input and after it.

        A model reads a text better if it knows the question, and answers better if the question and the labels come
        last. But questions share a long input's KV cache only if it is first, and rows share a long question's.
        """
        question, labels = _parts(self.instructions), [_text(self._listing("Answer with one of:"))]
        length = _length([*question, *labels])
        if input_length > max(_SHORT, length) or length == math.inf:
            return [], [*question, *labels]
        if length <= _SHORT:
            return question, [*question, *labels]
        if _length(labels) <= _SHORT:
            return question, labels
        return [*question, *labels], [_text("Answer with one of the labels above.")]

    def _around_in_version_1(self, input_length: float) -> tuple[Parts, Parts]:
        below, above = (
            [*_parts(self.instructions), _text(self._listing(f"Choose one of these labels for the text {place}:"))]
            for place in ("below", "above")
        )
        return (below, []) if input_length < math.inf and input_length <= max(_SHORT, _length(below)) else ([], above)

    def _listing(self, ask: str) -> str:
        pairs = list(zip_longest(self.labels, self.descriptions))
        if self.kind == "choice" and self.version > 1:
            pairs.sort()  # so that the order in which they were given changes nothing
        lines = [f"{to_json(label)}: {description}" if description else to_json(label) for label, description in pairs]
        return "\n".join([ask, *lines]) if any(self.descriptions) else f"{ask} {', '.join(lines)}"


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _parts(content: Any) -> list[Any]:
    if isinstance(content, list):
        return content
    return [_text(content)] if content else []


def _length(parts: list[Any]) -> float:
    """The length in characters. A picture counts as longer than any text."""
    texts = [part.get("text") if isinstance(part, Mapping) else None for part in parts]
    return sum(len(text) if isinstance(text, str) else math.inf for text in texts)


@dataclass(frozen=True)
class Label:
    tokens: Sequence[int]  # never empty
    ends: Sequence[int]  # the tokens that can close the label's quotes


def prompt_up_to_label(vocabulary: Vocabulary, messages: Messages) -> ChatPrompt:
    """The prompt for messages that end with the start of an answer. That answer has no reasoning."""
    reply, start = messages[-1], messages[-1]["content"]
    prompt = Conversation(messages, continues=True, think=False).prompt(vocabulary)
    text = prompt.escaped_text.removesuffix(start)
    if not text[-1:].isspace():  # as in "Assistant:", where the space comes with the reply
        past = Conversation([{"role": "user", "content": "?"}, reply], generation_prompt=False).prompt(vocabulary)
        if f"{text[-1:]} {start}" in past.text:
            text += " "
    return replace(prompt, escaped_text=text + start)


def tokenise_labels(vocabulary: Vocabulary, prompt: ChatPrompt, labels: Sequence[str]) -> tuple[list[int], list[Label]]:
    """Tokenise each label in quotes, as the model would write it after the prompt.

    Returns the tokens that all labels start with, which replace the prompt's last token, and the rest of each label.
    If a quoted label is a single token, none are shared, and every label starts with the prompt's last token.
    """
    controls, tail = prompt.controls, prompt.escaped_text[-_TAIL_CHARACTERS:]
    start = len(controls.encode(tail, add_special=False)) - 1
    whole = [controls.encode(f"{tail} {controls.escape(to_json(each))}", add_special=False)[start:] for each in labels]
    columns = zip(*(tokens[:-2] for tokens in whole), strict=False)
    shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
    ends = {last: _extensions(vocabulary, last) for last in {tokens[-1] for tokens in whole}}
    return shared, [Label(tokens[len(shared) : -1], ends[tokens[-1]]) for tokens in whole]


def _extensions(vocabulary: Vocabulary, closing: int) -> list[int]:
    """The token `closing`, which ends in a quote, and the tokens that start with it, such as `".` for `"`."""
    if (tokens := _tokens_with_quotes.get(vocabulary)) is None:
        pieces = ((vocabulary.piece(token), token) for token in range(vocabulary.size))
        tokens = sorted(each for each in pieces if b'"' in each[0])
        _tokens_with_quotes[vocabulary] = tokens
    start = vocabulary.piece(closing)
    longer = takewhile(lambda each: each[0].startswith(start), tokens[bisect_left(tokens, (start,)) :])
    return sorted({closing, *(token for _, token in longer)})
