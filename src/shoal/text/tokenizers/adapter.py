"""One interface for tokenizers 1.x and 0.2x. transformers needs the older, and Shoal should install beside it."""

import json
import threading
from collections.abc import Collection
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import tokenizers

_LONG_TEXT_CHARACTERS = 1 << 15
_long_text_lock = threading.Lock()  # long texts take turns, so that their working memory doesn't add up


class TokenizerAdapter:
    """Safe to share between threads."""

    def __init__(self, tokenizer: Any) -> None:
        self._is_compiled = hasattr(tokenizer, "compile")
        if self._is_compiled:
            tokenizer.padding = tokenizer.truncation = None
        else:
            tokenizer.no_padding()
            tokenizer.no_truncation()
        self._json: bytes = tokenizer.to_str().encode()  # a compiled tokenizer can't be changed, or copied with changes
        self.tokenizer = tokenizer.compile() if self._is_compiled else tokenizer
        self.added = self.tokenizer.added_tokens if self._is_compiled else tokenizer.get_added_tokens_decoder()
        self._prefixed: dict[tuple[str, frozenset[str]], tuple[TokenizerAdapter, dict[int, list[int]]]] = {}
        self._lock = threading.Lock()

    def encode(self, text: str, *, add_special: bool, parse_special: bool) -> list[int]:
        options = {"encode_special_tokens": not parse_special} if self._is_compiled else {}
        tokenizer = self.tokenizer if self._is_compiled or parse_special else self._literal
        with _long_text_lock if len(text) > _LONG_TEXT_CHARACTERS else nullcontext():
            # Unlike `encode`, this is sure to release the GIL.
            ids: list[int] = tokenizer.encode_batch([text], add_special_tokens=add_special, **options)[0].ids
        return ids

    def encode_prefixed(self, text: str, prefix: str, names: frozenset[str], *, add_special: bool) -> list[int]:
        with self._lock:
            if (prefix, names) not in self._prefixed:
                self._prefixed[prefix, names] = self._with_prefix(prefix, names)
        copy, own_ids = self._prefixed[prefix, names]
        ids = copy.encode(text, add_special=False, parse_special=True)
        before, after = self.frame if add_special else ([], [])
        return [*before, *(own for token in ids for own in own_ids.get(token, (token,))), *after]

    def _with_prefix(self, prefix: str, names: Collection[str]) -> tuple["TokenizerAdapter", dict[int, list[int]]]:
        """A copy whose added tokens are renamed, and what its ids stand for here, where that differs."""
        description = json.loads(self._json)
        own_ids = {token["content"]: token["id"] for token in description["added_tokens"]}
        for token in description["added_tokens"]:
            token["content"] = prefix * (token["content"] in names) + token["content"]
        copy = TokenizerAdapter(tokenizers.Tokenizer.from_str(json.dumps(description)))
        find = self.tokenizer.token_to_id
        # SentencePiece's merges can build a control token out of its letters.
        spelt = {own_ids[name]: [find(letter) for letter in name] for name in names}
        merged = {token: letters for token, letters in spelt.items() if None not in letters}
        return copy, merged | {i: [own_ids[token.content.removeprefix(prefix)]] for i, token in copy.added.items()}

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """What `add_special` puts before a text and after it."""
        bare, framed = (self.encode("a", add_special=adds, parse_special=True) for adds in (False, True))
        start = framed.index(bare[0])
        return framed[:start], framed[start + len(bare) :]

    @cached_property
    def pair_frame(self) -> tuple[list[int], list[int], list[int]]:
        """What stands before a pair of texts, between them and after them."""
        (before, after), bare = self.frame, self.encode("a", add_special=False, parse_special=True)
        framed: list[int] = self.tokenizer.encode_batch([("a", "a")])[0].ids
        return before, framed[len(before) + len(bare) : len(framed) - len(bare) - len(after)], after

    @cached_property
    def _literal(self) -> Any:
        """Before 1.0 this is a setting of the tokenizer and not of a call."""
        copy: Any = tokenizers.Tokenizer.from_str(self._json.decode())
        copy.encode_special_tokens = True
        return copy
