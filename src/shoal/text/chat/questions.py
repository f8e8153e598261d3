"""A question with a fixed set of labels for answers: the prompt that asks it, and the tokens that score each label."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile, zip_longest
from typing import Any
from weakref import WeakKeyDictionary

from shoal._errors import RequestError
from shoal.text.chat.conversation import ChatPrompt, Conversation
from shoal.text.chat.tools import to_json
from shoal.text.tokenizers.vocabulary import Vocabulary

_MAX_LABELS = 255
_MAX_LABEL_LENGTH = 1024
_SHORT_INPUT = 1000  # characters

Messages = Sequence[Mapping[str, Any]]
Parts = list[dict[str, Any]]

# Without this prefill, a small model tries to write a sentence, and its scores then favour the first label.
_ANSWER_START = "Label:"
_TAIL_CHARACTERS = 128  # only this much of a prompt's end affects how a label is tokenised

_tokens_with_quotes: WeakKeyDictionary[Vocabulary, list[int]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Question:
    labels: Sequence[str]
    instructions: str | Parts = ""  # a message's content
    descriptions: Sequence[str] = ()  # of the labels, where they have one
    follows_input: bool = False  # put the question after the input, even if that is short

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

    def added_to(self, messages: Messages) -> list[Mapping[str, Any]]:
        """The messages with the question added.

        The question goes before a single short text, so that a job's rows share its KV cache. Otherwise it goes last,
        so that several questions share the input's KV cache, and the question is next to the answer.
        """
        before, after = self._content("below"), self._content("above")
        if not messages or messages[-1].get("role") != "user":
            return [*messages, {"role": "user", "content": after}]
        *earlier, last = messages
        given = _parts(last.get("content"))
        is_alone = all(message.get("role") in ("system", "developer") for message in earlier)
        if is_alone and not self.follows_input and _length(given) <= max(_SHORT_INPUT, _length(before)):
            return [*earlier, {**last, "content": [*before, _text(""), *given]}]
        return [*earlier, {**last, "content": [*given, _text(""), *after]}]

    def _listing(self, place: str) -> str:
        ask = f"Choose one of these labels for the text {place}:"
        if not any(self.descriptions):
            return f"{ask} {', '.join(map(to_json, self.labels))}"
        pairs = zip_longest(map(to_json, self.labels), self.descriptions)
        return "\n".join([ask, *(f"{label}: {description}" if description else label for label, description in pairs)])

    def _content(self, place: str) -> Parts:
        return [*_parts(self.instructions), *_parts(self._listing(place))]


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _parts(content: Any) -> list[Any]:
    if isinstance(content, list):
        return content
    return [_text(content)] if content else []


def _length(parts: list[Any]) -> float:
    """The length in characters. A picture counts as longer than any text."""
    texts = [part.get("text") if isinstance(part, Mapping) else None for part in parts]
    return sum(len(text) if isinstance(text, str) else float("inf") for text in texts)


@dataclass(frozen=True)
class Label:
    tokens: Sequence[int]  # never empty
    ends: Sequence[int]  # the tokens that can close the label's quotes


def prompt_up_to_label(vocabulary: Vocabulary, messages: Messages) -> ChatPrompt:
    """The prompt, followed by the start of an answer that has no reasoning."""
    reply = {"role": "assistant", "content": _ANSWER_START}
    prompt = Conversation([*messages, reply], continues=True, think=False).prompt(vocabulary)
    text = prompt.escaped_text.removesuffix(_ANSWER_START)
    if not text[-1:].isspace():  # as in "Assistant:", where the space comes with the reply
        past = Conversation([{"role": "user", "content": "?"}, reply], generation_prompt=False).prompt(vocabulary)
        if f"{text[-1:]} {_ANSWER_START}" in past.text:
            text += " "
    return replace(prompt, escaped_text=text + _ANSWER_START)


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
        tokens = [token for token in range(vocabulary.size) if b'"' in vocabulary.piece(token)]
        _tokens_with_quotes[vocabulary] = tokens
    start = vocabulary.piece(closing)
    return sorted({closing, *(token for token in tokens if vocabulary.piece(token).startswith(start))})
