"""A model's tokenizer, with the special tokens and chat templates that come with it."""

import copy
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import tokenizers

from shoal._errors import CheckpointError, RequestError
from shoal.checkpoints.checkpoint import ChatPreset
from shoal.text.tokenizers.adapter import TokenizerAdapter
from shoal.text.tokenizers.bounded import tokens_within

# Tokens that mark tool calls and reasoning stay in generated text even where they are special, for the parsers.
PARSER_MARKERS = frozenset(
    {"<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<think>", "</think>"}
)

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE writes printable bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {256 + rank: byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


@dataclass(frozen=True)
class TokenizerConfig:
    """What a checkpoint says about using its tokenizer."""

    end_tokens: frozenset[int] = frozenset()
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # bos_token and the like, for templates
    templates: Mapping[str, str] = field(default_factory=dict)  # "default", and perhaps "tool_use"
    suppressed: frozenset[int] = frozenset()  # never generated, as Gemma 4 asks for its picture and sound markers
    accepts_images: bool = False  # its messages may hold pictures
    picture_marker: str = ""  # stands for a picture in a rendered chat
    tower_refusal: str | None = None  # as in `ModelSpec`
    preset: ChatPreset = field(default_factory=ChatPreset)


class Vocabulary:
    """Converts between text, token ids and token bytes. Immutable, so safe to share between threads."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, config: TokenizerConfig) -> None:
        self._adapter = TokenizerAdapter(tokenizer)
        self._tokenizer, self._added = self._adapter.tokenizer, self._adapter.added
        self.config = config
        self.size = max(self._tokenizer.get_vocab_size(), max(self._added, default=0) + 1)
        # Special tokens that are left out of generated text.
        self.hidden = frozenset(
            i for i, token in self._added.items() if token.special and token.content not in PARSER_MARKERS
        )
        self.added_names = frozenset(str(token.content) for token in self._added.values())
        self.special_names = frozenset(str(token.content) for token in self._added.values() if token.special)
        steps = _decoder_steps(tokenizer)
        self._byte_level = "ByteLevel" in steps
        if not self._byte_level and not steps.keys() & {"Metaspace", "Replace", "WordPiece"}:
            raise CheckpointError(
                "the tokenizer is none of byte-level BPE, SentencePiece and WordPiece, the kinds that Shoal reads"
            )
        self._word_pieces = "WordPiece" in steps
        # SentencePiece puts a space before a text, which decoding takes away again.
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
        return self._adapter.encode(text, add_special=add_special, parse_special=parse_special)

    def encode_within(
        self, text: str, limit: int, *, add_special: bool = True, parse_special: bool = True
    ) -> list[int]:
        """Raises a `ContextError` for a long text, as soon as it is clear that it has more than `limit` tokens."""
        return tokens_within(partial(self.encode, add_special=add_special, parse_special=parse_special), text, limit)

    @property
    def frame(self) -> tuple[list[int], list[int]]:
        """The tokens that `add_special` puts before a text and after it."""
        return self._adapter.frame

    @property
    def pair_frame(self) -> tuple[list[int], list[int], list[int]]:
        """The tokens before, between and after a cross-encoder's two texts."""
        return self._adapter.pair_frame

    def token_id(self, name: str) -> int | None:
        token: int | None = self._tokenizer.token_to_id(name)
        return token

    def encode_prefixed(self, text: str, prefix: str, names: frozenset[str], *, add_special: bool) -> list[int]:
        """Reads the added tokens `names` only where `prefix` stands before them. Elsewhere they are plain text."""
        return self._adapter.encode_prefixed(text, prefix, names, add_special=add_special)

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
        if token in self._added:
            return str(self._added[token].content).encode()
        name: str = self._tokenizer.id_to_token(token) or ""
        if self._word_pieces:
            return (name[2:] if name.startswith("##") else " " * bool(name) + name).encode()
        if self._byte_level:
            try:
                return name.translate(_BYTE_OF).encode("latin-1")
            except UnicodeEncodeError:
                return name.encode()
        byte = _BYTE_TOKEN.fullmatch(name)
        return bytes.fromhex(byte[1]) if byte else name.replace("▁", " ").encode()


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


def _decoder_steps(tokenizer: tokenizers.Tokenizer) -> dict[str, Any]:
    if tokenizer.decoder is None:
        return {}
    decoder = json.loads(tokenizer.decoder.__getstate__())
    return {step["type"]: step for step in decoder.get("decoders", [decoder])}
