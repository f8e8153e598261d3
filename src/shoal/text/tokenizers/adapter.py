"""One interface for tokenizers 1.x and 0.2x. transformers needs the older, and Shoal should install beside it."""

from functools import cached_property
from typing import Any

import tokenizers


class TokenizerAdapter:
    """Safe to share between threads."""

    def __init__(self, tokenizer: Any) -> None:
        self._is_compiled = hasattr(tokenizer, "compile")
        if self._is_compiled:
            tokenizer.padding = tokenizer.truncation = None
            tokenizer = tokenizer.compile()
        else:
            tokenizer.no_padding()
            tokenizer.no_truncation()
        self.tokenizer = tokenizer
        self.added = tokenizer.added_tokens if self._is_compiled else tokenizer.get_added_tokens_decoder()

    def encode(self, text: str, *, add_special: bool, parse_special: bool) -> list[int]:
        options = {"encode_special_tokens": not parse_special} if self._is_compiled else {}
        tokenizer = self.tokenizer if self._is_compiled or parse_special else self._literal
        # Unlike `encode`, this is sure to release the GIL.
        ids: list[int] = tokenizer.encode_batch([text], add_special_tokens=add_special, **options)[0].ids
        return ids

    @cached_property
    def _literal(self) -> Any:
        """Before 1.0 this is a setting of the tokenizer and not of a call."""
        copy: Any = tokenizers.Tokenizer.from_str(self.tokenizer.to_str())
        copy.encode_special_tokens = True
        return copy
