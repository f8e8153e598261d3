"""Compiles a constraint with llguidance, and follows an answer through it token by token."""

import re
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from types import SimpleNamespace
from typing import Any

import llguidance
import numpy as np

from shoal._errors import RequestError, first_line
from shoal.text.constraints import deep_stack
from shoal.text.constraints.constraint import PARSER_LIMITS, Constraint
from shoal.text.constraints.gbnf import GbnfError, resolve_tokens
from shoal.text.constraints.likely_token import LikelyToken, likely_token
from shoal.text.tokenizers.vocabulary import Vocabulary

# Matches JSON's whitespace. Its group has what to keep: a string, even unfinished, or a final space after `,` or `:`.
_STRING_OR_SPACE = re.compile(r'("(?:\\.|[^"\\])*(?:"|\\?\Z)|(?<=[,:]) (?=\s*\Z))|\s', re.DOTALL)

# A sequence's masks may take this long on average, and so much more in a burst. JSON's take about 0.1 ms.
_TOKEN_SECONDS, _SPARE_SECONDS = 0.05, 2.0

_TAIL_BYTES = 96  # of the answer's end that a matcher keeps, which is enough for the longest number

# A double has 17 significant digits, and an exponent of three.
_TOO_LONG = re.compile(rb"(?:^|[\s:,\[=>])-?(?:\d{24,}|\d+\.\d{20,}|\d+(?:\.\d+)?[eE][-+]?\d{3,})\Z")
_ONLY_ZEROS = re.compile(rb"\.0+\Z")

# To force tokens, llguidance tokenises fixed text by itself. SentencePiece then adds a space that the grammar rejects.
_PREAMBLE = '%llguidance {"no_forcing": true}\n'


class _DigitLimit:
    """Ends a long JSON number. A schema bounds only a number's value, so a model could add digits for ever."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        first = np.array([piece[0] if piece else 0 for piece in pieces])
        self._digits = _bitmask((first >= ord("0")) & (first <= ord("9")))
        self._zeros = _bitmask(first == ord("0"))
        self._quotes = _bitmask(first == ord('"'))

    def apply(self, mask: bytes, tail: bytes) -> bytes:
        """The mask without digits, if the output ends in a long number and something else can follow."""
        if not (tail[-1:].isdigit() and _TOO_LONG.search(tail)):
            return mask
        allowed = int.from_bytes(mask, "little")
        if allowed & self._quotes:  # these digits are in a string
            return mask
        narrowed = allowed & ~self._digits
        if not narrowed and _ONLY_ZEROS.search(tail):  # the number must be positive, and so needs a non-zero digit
            narrowed = allowed & ~self._zeros
        return (narrowed or allowed).to_bytes(len(mask), "little")


def _bitmask(members: "np.typing.NDArray[np.bool_]") -> int:
    return int.from_bytes(np.packbits(members, bitorder="little").tobytes(), "little")


class Matcher:
    """One sequence's state in a grammar. Only one thread may use it at a time.

    An ambiguous grammar's work can grow with the cube of the answer's length, so its time is limited.
    """

    def __init__(
        self, matcher: llguidance.LLMatcher, field: str, vocabulary: Vocabulary, digits: _DigitLimit | None, tail: bytes
    ) -> None:
        self._matcher, self._field, self._vocabulary, self._digits = matcher, field, vocabulary, digits
        self._tail = tail[-_TAIL_BYTES:]
        self.mask: bytes | None = None  # of the tokens that may come next, once `compute_mask` has run
        self.mask_seconds = 0.0  # that the latest took
        self._spare_seconds = _SPARE_SECONDS

    def copy(self) -> "Matcher":
        twin = copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    @property
    def complete(self) -> bool:
        """Whether only an end token can follow."""
        return self._matcher.is_stopped()

    def accept(self, token: int) -> None:
        """This holds the GIL, for a small part of the time that the mask took."""
        self._matcher.consume_token(token)
        self._tail, self.mask = (self._tail + self._vocabulary.piece(token))[-_TAIL_BYTES:], None
        self._check()

    def compute_mask(self) -> bytes:
        """This releases the GIL, and may take seconds."""
        began = time.thread_time()
        mask = self._matcher.compute_bitmask()
        self.mask_seconds = time.thread_time() - began
        self._spare_seconds = min(self._spare_seconds + _TOKEN_SECONDS, _SPARE_SECONDS) - self.mask_seconds
        if self._spare_seconds < 0:
            raise _too_slow(self._field)
        self._check()
        self.mask = self._digits.apply(mask, self._tail) if self._digits else mask
        return self.mask

    def likely_token(self) -> LikelyToken | None:
        """A guess of the next token, if its mask is computed and allows only a few."""
        return likely_token(self.mask, self._tail, self._vocabulary.piece) if self.mask else None

    def draft_masks(self, drafts: Sequence[int], seconds: float) -> list[bytes]:
        """Advance through draft tokens, and return the mask after each, up to one that is not allowed or takes long."""
        masks, deadline = [], time.thread_time() + seconds
        with suppress(RequestError):
            for token in drafts:
                if not (self.mask and allows(self.mask, token)) or time.thread_time() > deadline:
                    break
                self.accept(token)
                masks.append(self.compute_mask())
        return masks

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = _explain(self._matcher.get_error())
            raise RequestError(f"{self._field} can't be enforced on this answer: {reason}; simplify it", self._field)


def allows(mask: bytes, token: int) -> bool:
    return token >> 3 < len(mask) and bool(mask[token >> 3] >> (token & 7) & 1)


def _too_slow(field: str) -> RequestError:
    return RequestError(
        f"{field} is too slow to follow, as an ambiguous grammar is; write it so that a text has only one reading",
        field,
        code="slow_grammar",
    )


class GrammarCompiler:
    """Compiles constraints for one model. Its token index is built at the first use, on the caller's thread."""

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        self._vocabulary = vocabulary
        self._size = size
        self._lock = threading.Lock()
        self._index: tuple[llguidance.LLTokenizer, _DigitLimit] | None = None

    def compile(self, constraint: Constraint) -> Matcher:
        field = constraint.field
        with self._lock:
            self._index = tokenizer, digits = self._index or self._build_index(field)
        try:
            grammar = _PREAMBLE + resolve_tokens(constraint.lark, self._vocabulary, self._size)
        except GbnfError as error:
            raise RequestError(f"{field} can't be enforced: {error}", field) from None
        matcher = deep_stack.call(lambda: llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=PARSER_LIMITS))
        # A warning means that part of the schema would be ignored.
        problems = matcher.get_grammar_warnings()
        matcher.compute_bitmask()
        if matcher.is_error() or problems:
            raise RequestError(f"{field} can't be enforced: {_explain(matcher.get_error() or problems[0])}", field)
        is_json = "%json {" in grammar
        written: str | None = ""
        if constraint.prefix:
            matcher, written = _after_prefill(constraint, matcher, tokenizer, self._vocabulary, is_json=is_json)
        if written is None:
            raise RequestError(
                f"the prefilled answer starts as {field} asks, and then breaks it; correct it or leave it out", field
            )
        compiled = Matcher(matcher, field, self._vocabulary, digits if is_json else None, written.encode())
        compiled.compute_mask()
        return compiled

    def _build_index(self, field: str) -> tuple[llguidance.LLTokenizer, _DigitLimit]:
        vocabulary = self._vocabulary
        ends = sorted(token for token in vocabulary.end_tokens if 0 <= token < self._size)
        if not ends:
            raise RequestError(f"{field} needs a model with an end token, and this one has none", field)
        pieces = [vocabulary.piece(token) for token in range(self._size)]
        special = sorted(token for token in {*vocabulary.hidden, *ends} if token < self._size)
        source = _TokenSource(
            vocabulary, eos_token_id=ends[0], bos_token_id=None, tokens=pieces, special_token_ids=special
        )
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(source), eos_token=ends), _DigitLimit(pieces)


class _TokenSource(SimpleNamespace):
    """A vocabulary, with the interface that llguidance's `TokenizerWrapper` expects."""

    def __init__(self, vocabulary: Vocabulary, **fields: Any) -> None:
        super().__init__(**fields)
        self._vocabulary = vocabulary

    def __call__(self, text: bytes | str) -> list[int]:
        text = text.decode() if isinstance(text, bytes) else text
        return self._vocabulary.encode(text, add_special=False, parse_special=False)


def _after_prefill(
    constraint: Constraint,
    matcher: llguidance.LLMatcher,
    tokenizer: llguidance.LLTokenizer,
    vocabulary: Vocabulary,
    *,
    is_json: bool,
) -> tuple[llguidance.LLMatcher, str | None]:
    """A matcher that is past the start of an answer that the caller wrote, and the text that it consumed.

    The text is None if the prefill starts as the grammar demands and then breaks it.
    """
    prefill, deadline = constraint.prefix, time.thread_time() + _SPARE_SECONDS

    def after(tokens: list[int]) -> llguidance.LLMatcher | None:
        ahead = matcher.deep_copy()
        for token in tokens:  # one at a time, since llguidance holds the GIL
            if not ahead.try_consume_tokens([token]):
                return None
            if time.thread_time() > deadline:
                raise _too_slow(constraint.field)
        return ahead

    texts = [prefill, prefill.lstrip()]
    if is_json:  # unlike the model, a prefill may use any whitespace
        texts.append(_STRING_OR_SPACE.sub(lambda found: found[1] or "", prefill))
    spellings = [(text, tokenizer.greedy_tokenize(text)) for text in texts]
    # Only the vocabulary's own encoding has the special tokens that a grammar can name, but it may add a space.
    encoded = vocabulary.encode(prefill, add_special=False)
    if b"".join(map(vocabulary.piece, encoded)) == prefill.encode():
        spellings.append((prefill, encoded))
    for text, tokens in spellings:
        if advanced := after(tokens):
            return advanced, text
    # After a lead-in such as "Here it is:", the constrained text has yet to start.
    first = tokenizer.greedy_tokenize(prefill.lstrip()[:1])
    return matcher, None if after(first) else ""


def _explain(message: str) -> str:
    """llguidance's error for a user, without positions in the generated grammar or advice on llguidance's options."""
    if regex := re.search(r"regex parse error:\n\s*(.*)\n(?s:.*?)error: (.*)", message):
        return f"the regex {regex[1]:.100} is at fault: {first_line(regex[2])}"
    if "coerce_one_of" in message:
        return "the options of a oneOf may overlap; use anyOf, or give each a required property with its own const"
    return first_line(re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|; consider making.*", "", message))
