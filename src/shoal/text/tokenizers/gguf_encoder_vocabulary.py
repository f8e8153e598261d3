"""The WordPiece and Unigram tokenizers of encoders, from a GGUF file's metadata."""

import base64
from collections.abc import Mapping
from typing import Any

from gguf import TokenType

_WORD_START = "▁"


def word_piece(keys: Mapping[str, Any]) -> dict[str, Any]:
    """GGUF marks the pieces that start a word, where WordPiece marks the others."""

    def spelling(token: str, kind: int) -> str:
        if kind in (TokenType.CONTROL, TokenType.UNKNOWN):
            return token
        return token[1:] if token.startswith(_WORD_START) else f"##{token}"

    tokens = [spelling(token, kind) for token, kind in zip(keys["tokens"], keys["token_type"], strict=True)]
    lower_case = keys.get("normalizer.lowercase", True)
    normalizer = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, "lowercase": lower_case}
    model = {"type": "WordPiece", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    model |= {
        "vocab": {token: i for i, token in enumerate(tokens)},
        "unk_token": tokens[keys.get("unknown_token_id", 100)],
    }
    first, last = keys.get("bos_token_id", keys.get("cls_token_id", 101)), keys.get("seperator_token_id", 102)
    return {
        "normalizer": normalizer | {"strip_accents": keys.get("normalizer.strip_accents", lower_case)},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": model,
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "post_processor": {"type": "BertProcessing", "cls": [tokens[first], first], "sep": [tokens[last], last]},
    }


def unigram(keys: Mapping[str, Any]) -> dict[str, Any]:
    """XLM-RoBERTa's, which GGUF calls t5."""
    tokens, table = keys["tokens"], bytes(value & 255 for value in keys.get("precompiled_charsmap", ()))
    scheme = "always" if keys.get("add_space_prefix", True) else "never"
    marks = {"type": "Metaspace", "replacement": _WORD_START, "prepend_scheme": scheme, "split": True}
    splits = [{"type": "WhitespaceSplit"}] if keys.get("remove_extra_whitespaces", True) and scheme == "always" else []
    first, last = keys.get("bos_token_id", 0), keys.get("eos_token_id", 2)
    frame = {"type": "RobertaProcessing", "trim_offsets": False, "add_prefix_space": False}
    pieces = list(zip(tokens, keys["scores"], strict=True))
    return {
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()}
        if table
        else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, marks]},
        "model": {"type": "Unigram", "vocab": pieces, "unk_id": keys.get("unknown_token_id", 3)},
        "decoder": marks,
        "post_processor": frame | {"cls": [tokens[first], first], "sep": [tokens[last], last]},
    }
