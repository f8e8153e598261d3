"""A reply that names a label: the prompt up to that label, and its tokens as the model would write them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from weakref import WeakKeyDictionary

from shoal.text.chat.conversation import ChatPrompt, Conversation
from shoal.text.chat.questions import Messages, quoted
from shoal.text.tokenizers.vocabulary import Vocabulary

# Left to start its own reply, a small model wants to write a sentence, and then favours the first label of the list.
_OPENING = "Label:"
_TAIL = 128  # characters of a prompt's end, which is all that bears on how a label is tokenised

_tokens_with_quotes: WeakKeyDictionary[Vocabulary, list[int]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Label:
    tokens: Sequence[int]  # never empty
    ends: Sequence[int]  # any one of these closes it


def prompt_up_to_label(vocabulary: Vocabulary, messages: Messages) -> ChatPrompt:
    """The prompt with the opening of an answer that has no reasoning."""
    reply = {"role": "assistant", "content": _OPENING}
    prompt = Conversation([*messages, reply], continues=True, think=False).prompt(vocabulary)
    text = prompt.escaped_text.removesuffix(_OPENING)
    if not text[-1:].isspace():  # as in "Assistant:", where the space comes with the reply
        past = Conversation([{"role": "user", "content": "?"}, reply], generation_prompt=False).prompt(vocabulary)
        text += " " * (f"{text[-1:]} {_OPENING}" in past.text)
    return replace(prompt, escaped_text=text + _OPENING)


def tokenise_labels(vocabulary: Vocabulary, prompt: ChatPrompt, labels: Sequence[str]) -> tuple[list[int], list[Label]]:
    """What replaces the prompt's last token, up to where the quoted labels part, and each one's tokens from there.

    That token goes with the labels if one of them is a single token, quotes and all.
    """
    controls, tail = prompt.controls, prompt.escaped_text[-_TAIL:]
    start = len(controls.encode(tail, add_special=False)) - 1
    whole = [controls.encode(f"{tail} {controls.escape(quoted(each))}", add_special=False)[start:] for each in labels]
    columns = zip(*(tokens[:-2] for tokens in whole), strict=False)
    shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
    ends = {last: _extensions(vocabulary, last) for last in {tokens[-1] for tokens in whole}}
    return shared, [Label(tokens[len(shared) : -1], ends[tokens[-1]]) for tokens in whole]


def _extensions(vocabulary: Vocabulary, closing: int) -> list[int]:
    """A token that ends in a quote, and those that go on from it, as with a full stop."""
    if (tokens := _tokens_with_quotes.get(vocabulary)) is None:
        tokens = [token for token in range(vocabulary.size) if b'"' in vocabulary.piece(token)]
        _tokens_with_quotes[vocabulary] = tokens
    start = vocabulary.piece(closing)
    return sorted({closing, *(token for token in tokens if vocabulary.piece(token).startswith(start))})
