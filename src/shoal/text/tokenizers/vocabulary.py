"""A model's vocabulary: its tokenizer, special tokens and chat templates."""

import copy
import json
import re
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import tokenizers

from shoal._errors import CheckpointError, ContextError, RequestError
from shoal.checkpoints.checkpoint import ChatPreset

Encode = Callable[[str], list[int]]

MAX_COUNTED_TOKENS = 1 << 20  # the limit of the routes that only tokenise or count, unless the context is longer

# The reply parser needs these tokens, so they stay in generated text even if they are special.
_PARSER_MARKERS = frozenset(
    {"<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<think>", "</think>"}
)

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE writes printable bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {256 + rank: byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}

# A tokenizer takes up to 200 bytes of memory for each character. So long texts are tokenised one at a time, and very
# long ones only as far as their tokens can be used.
_LONG_TEXT_CHARACTERS = 1 << 15
_WHOLE_CHARACTERS = 1 << 18  # a text up to this long is always tokenised whole
_CUT_TOKENS = 1024  # cutting a text changes only the tokens next to the cut, and far fewer than this
_long_text_lock = threading.Lock()


@dataclass(frozen=True)
class TokenizerConfig:
    """What a model's files say about how to use its tokenizer."""

    end_tokens: frozenset[int] = frozenset()
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # bos_token and the like, for templates
    templates: Mapping[str, str] = field(default_factory=dict)  # "default", and perhaps "tool_use"
    suppressed: frozenset[int] = frozenset()  # never generated, such as Gemma 4's picture and audio markers
    # A GGUF file's BOS goes before a chat whose template leaves it out, as in llama.cpp. transformers adds none.
    chats_start_with_bos: bool = False
    accepts_images: bool = False  # messages may contain pictures
    picture_marker: str = ""  # stands for a picture in a rendered chat
    vision_refusal: str | None = None  # why the model's vision tower can't be used
    preset: ChatPreset = field(default_factory=ChatPreset)


class Vocabulary:
    """Converts between text, token ids and token bytes. Immutable, so safe to share between threads."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, config: TokenizerConfig, source: str | None = None) -> None:
        """`source` is the JSON that the tokenizer was made from, if that has no padding or truncation."""
        self._hf = _HfTokenizer(tokenizer, source)
        self._tokenizer, self._added = self._hf.tokenizer, self._hf.added
        self.config = config
        self.size = max(self._tokenizer.get_vocab_size(), max(self._added, default=0) + 1)
        # The ids of the special tokens that are left out of generated text.
        self.hidden = frozenset(
            i for i, token in self._added.items() if token.special and token.content not in _PARSER_MARKERS
        )
        self.added_names = frozenset(str(token.content) for token in self._added.values())
        self.special_names = frozenset(str(token.content) for token in self._added.values() if token.special)
        steps = _decoder_steps(tokenizer)
        self._byte_level = "ByteLevel" in steps
        if not self._byte_level and not steps.keys() & {"Metaspace", "Replace", "WordPiece"}:
            raise CheckpointError("Shoal reads only byte-level BPE, SentencePiece and WordPiece tokenizers")
        self._word_pieces = "WordPiece" in steps
        # SentencePiece adds a space before a text, which decoding must remove.
        self.strips_first_space = (
            self._word_pieces
            or "Strip" in steps
            or steps.get("Metaspace", {}).get("prepend_scheme", "never") != "never"
        )
        self._pieces: dict[int, bytes] = {}
        named_end = self._tokenizer.token_to_id(config.special_tokens.get("eos_token", ""))
        self.end_tokens = config.end_tokens if named_end is None else config.end_tokens | {named_end}

    def with_config(self, **changes: Any) -> "Vocabulary":
        other = copy.copy(self)
        other.config = replace(self.config, **changes)
        return other

    def encode(self, text: str, *, add_special: bool = True, parse_special: bool = True) -> list[int]:
        check_unicode(text)
        return self._hf.encode(text, add_special=add_special, parse_special=parse_special)

    def encode_within(
        self, text: str, limit: int, *, add_special: bool = True, parse_special: bool = True
    ) -> list[int]:
        """Like `encode`, but raises `ContextError` for a very long text that has far more than `limit` tokens."""
        return tokens_within(partial(self.encode, add_special=add_special, parse_special=parse_special), text, limit)

    def encode_prompt(self, text: str, limit: int) -> list[int]:
        """Like `encode_within`, but a text that spells BOS at its start, as a rendered chat does, gets no second."""
        tokens, before = self.encode_within(text, limit), self.surrounding_tokens[0]
        return tokens[len(before) :] if tokens[: 2 * len(before)] == before * 2 else tokens

    @property
    def surrounding_tokens(self) -> tuple[list[int], list[int]]:
        """The tokens, such as BOS and EOS, that `add_special` puts before and after a text."""
        return self._hf.surrounding_tokens

    @property
    def pair_frame(self) -> tuple[list[int], list[int], list[int]]:
        """The tokens before, between and after a cross-encoder's two texts."""
        return self._hf.pair_frame

    def token_id(self, name: str) -> int | None:
        token: int | None = self._tokenizer.token_to_id(name)
        return token

    def stored_name(self, token: int) -> str:
        """A token as the tokenizer's file spells it, such as "Ġfish"."""
        return str(self._added[token].content) if token in self._added else self._tokenizer.id_to_token(token) or ""

    @property
    def bos(self) -> int | None:
        return self.token_id(self.config.special_tokens.get("bos_token", ""))

    def encode_prefixed(self, text: str, prefix: str, names: frozenset[str], *, add_special: bool) -> list[int]:
        """Encode `text`, where each added token in `names` counts as that token only directly after `prefix`."""
        return self._hf.encode_prefixed(text, prefix, names, add_special=add_special)

    def piece(self, token: int) -> bytes:
        """A token's bytes; for a special token, its name. Ids that only pad the embedding table are empty."""
        if token not in self._pieces:
            self._pieces[token] = self._read_piece(token)
        return self._pieces[token]

    def decode(self, tokens: Iterable[int]) -> str:
        """The text of a whole sequence, with special tokens by name."""
        text = b"".join(map(self.piece, tokens)).decode(errors="replace")
        return text.removeprefix(" ") if self.strips_first_space else text

    def _read_piece(self, token: int) -> bytes:
        name = self.stored_name(token)
        if token in self._added:
            return name.encode()
        if self._word_pieces:
            if name.startswith("##"):
                return name[2:].encode()
            return f" {name}".encode() if name else b""
        if self._byte_level:
            try:
                return name.translate(_BYTE_OF).encode("latin-1")
            except UnicodeEncodeError:
                return name.encode()
        byte = _BYTE_TOKEN.fullmatch(name)
        return bytes.fromhex(byte[1]) if byte else name.replace("▁", " ").encode()


class _HfTokenizer:
    """One thread-safe interface to versions 0.2x and 1.x of Hugging Face's `tokenizers`.

    transformers requires 0.2x, and Shoal must install beside it.
    """

    def __init__(self, tokenizer: Any, source: str | None = None) -> None:
        self._is_compiled = hasattr(tokenizer, "compile")
        if self._is_compiled:
            tokenizer.padding = tokenizer.truncation = None
        else:
            tokenizer.no_padding()
            tokenizer.no_truncation()
        self._json = (source or tokenizer.to_str()).encode()  # the only way to make a changed copy of a compiled one
        self.tokenizer = tokenizer.compile() if self._is_compiled else tokenizer
        self.added = self.tokenizer.added_tokens if self._is_compiled else tokenizer.get_added_tokens_decoder()
        self._prefixed: dict[tuple[str, frozenset[str]], tuple[_HfTokenizer, dict[int, list[int]]]] = {}
        self._lock = threading.Lock()

    def encode(self, text: str, *, add_special: bool, parse_special: bool) -> list[int]:
        options = {"encode_special_tokens": not parse_special} if self._is_compiled else {}
        tokenizer = self.tokenizer if self._is_compiled or parse_special else self._ignoring_special
        with _long_text_lock if len(text) > _LONG_TEXT_CHARACTERS else nullcontext():
            # Unlike `encode`, `encode_batch` releases the GIL in every version.
            ids: list[int] = tokenizer.encode_batch([text], add_special_tokens=add_special, **options)[0].ids
        return ids

    def encode_prefixed(self, text: str, prefix: str, names: frozenset[str], *, add_special: bool) -> list[int]:
        with self._lock:
            if (prefix, names) not in self._prefixed:
                self._prefixed[prefix, names] = self._with_prefix(prefix, names)
        copy, own_ids = self._prefixed[prefix, names]
        ids = copy.encode(text, add_special=False, parse_special=True)
        before, after = self.surrounding_tokens if add_special else ([], [])
        return [*before, *(own for token in ids for own in own_ids.get(token, (token,))), *after]

    def _with_prefix(self, prefix: str, names: Collection[str]) -> tuple["_HfTokenizer", dict[int, list[int]]]:
        """A copy in which the tokens in `names` start with `prefix`, and a map from its ids to the original's."""
        description = json.loads(self._json)
        own_ids = {token["content"]: token["id"] for token in description["added_tokens"]}
        for token in description["added_tokens"]:
            if token["content"] in names:
                token["content"] = prefix + token["content"]
        copy = _HfTokenizer(tokenizers.Tokenizer.from_str(json.dumps(description)))
        find = self.tokenizer.token_to_id
        # SentencePiece's merges can build a control token from plain letters. Such a token maps back to its letters.
        spelt = {own_ids[name]: [find(letter) for letter in name] for name in names}
        merged = {token: letters for token, letters in spelt.items() if None not in letters}
        return copy, merged | {i: [own_ids[token.content.removeprefix(prefix)]] for i, token in copy.added.items()}

    @cached_property
    def surrounding_tokens(self) -> tuple[list[int], list[int]]:
        bare, framed = (self.encode("a", add_special=adds, parse_special=True) for adds in (False, True))
        start = framed.index(bare[0])
        return framed[:start], framed[start + len(bare) :]

    @cached_property
    def pair_frame(self) -> tuple[list[int], list[int], list[int]]:
        (before, after), bare = self.surrounding_tokens, self.encode("a", add_special=False, parse_special=True)
        framed: list[int] = self.tokenizer.encode_batch([("a", "a")])[0].ids
        return before, framed[len(before) + len(bare) : len(framed) - len(bare) - len(after)], after

    @cached_property
    def _ignoring_special(self) -> Any:
        """A copy that reads special tokens as plain text. Before 1.0 that can't be chosen for each call."""
        copy: Any = tokenizers.Tokenizer.from_str(self._json.decode())
        copy.encode_special_tokens = True
        return copy


def _decoder_steps(tokenizer: tokenizers.Tokenizer) -> dict[str, Any]:
    if tokenizer.decoder is None:
        return {}
    decoder = json.loads(tokenizer.decoder.__getstate__())
    return {step["type"]: step for step in decoder.get("decoders", [decoder])}


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"the text has an unpaired surrogate at {error.start}; send valid Unicode", "prompt"
        ) from None


def check_tokens(tokens: Iterable[object], size: int, field: str) -> None:
    for token in tokens:
        if type(token) is not int or not 0 <= token < size:
            raise RequestError(f"{field} has the token id {token!r:.40}; use integers from 0 to {size - 1}", field)


def tokens_within(encode: Encode, text: str, limit: int) -> list[int]:
    """The text's tokens, which may exceed `limit`. Raises `ContextError` if just a part of the text has far more."""
    tokens, length = _encode_enough(lambda length: encode(text[:length]), len(text), limit)
    if length < len(text):
        raise ContextError(len(tokens) * len(text) // length, limit, is_estimate=True)
    return tokens


def first_tokens(encode: Encode, text: str, count: int) -> list[int]:
    """Tokenise at least the first `count` tokens of a text. Any beyond `count` may differ from the whole text's."""
    return _encode_enough(lambda length: encode(text[:length]), len(text), count)[0]


def last_tokens(encode: Encode, text: str, count: int) -> list[int]:
    """Tokenise at least the last `count` tokens of a text. Any before those may differ from the whole text's."""
    return _encode_enough(lambda length: encode(text[-length:]), len(text), count)[0]


def _encode_enough(encode_part: Callable[[int], list[int]], whole: int, count: int) -> tuple[list[int], int]:
    """Tokenise ever longer parts of a text, until one has well over `count` tokens or is the `whole` length.

    Returns that part's tokens and its length in characters.
    """
    length = max(_WHOLE_CHARACTERS, count + 2 * _CUT_TOKENS)
    while len(tokens := encode_part(length)) <= count + _CUT_TOKENS and length < whole:
        length *= 2
    return tokens, length
