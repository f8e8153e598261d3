"""Builds a tokenizer from a GGUF file's metadata."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import tokenizers
from gguf import TokenType

from shoal._errors import CheckpointError, first_line
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.text.tokenizers.gguf_encoder_vocabulary import unigram, word_piece
from shoal.text.tokenizers.pre_tokenizers import PRE_TOKENIZERS
from shoal.text.tokenizers.vocabulary import TokenizerConfig, Vocabulary

_SPECIAL_KEYS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_FIM_KEYS = ("fim_pre", "fim_suf", "fim_mid", "fim_rep", "fim_sep", "fim_pad", "prefix", "suffix", "middle")
_SPECIAL_KEYS |= {f"{key}_token": key for key in _FIM_KEYS}
# A GGUF file names one end token, though chat models end a turn with any of these.
_END_OF_TURN_TOKENS = {
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<|return|>",
    "<|call|>",
    "<\uff5cend▁of▁sentence\uff5c>",
}


def read_gguf_vocabulary(checkpoint: Checkpoint) -> Vocabulary:
    prefix = "tokenizer.ggml."
    keys = {key.removeprefix(prefix): value for key, value in checkpoint.metadata.items() if key.startswith(prefix)}
    _check_supported(checkpoint, keys)
    try:
        description = _MODELS[keys["model"]](keys)
        named_ends = _named_end_tokens(keys)
        added = _added_tokens(keys, named_ends.values())
        if keys["model"] == "llama" and checkpoint.metadata.get("general.architecture") == "phi3":
            # Phi-3's special tokens strip the whitespace after them, which GGUF has no field for.
            added = [token | {"rstrip": token["content"] not in ("<unk>", "<s>", "<|endoftext|>")} for token in added]
        description |= {"version": "1.0", "added_tokens": added}
        description["post_processor"] = description.get("post_processor") or _post_processor(keys)
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description))
        return Vocabulary(tokenizer, _tokenizer_config(checkpoint, keys, named_ends))
    except Exception as error:  # tokenizers has no error class of its own
        raise CheckpointError(
            f"the tokenizer in {checkpoint.path} is damaged ({first_line(error)}); download or convert it again"
        ) from None


def _check_supported(checkpoint: Checkpoint, keys: Mapping[str, Any]) -> None:
    if keys.get("model") not in list(_MODELS):
        raise CheckpointError(
            f"{checkpoint.path} has the tokenizer {keys.get('model')!r:.80}, which Shoal can't read; "
            "it supports gpt2 (byte-level BPE), llama (SentencePiece), gemma4, bert (WordPiece) and t5 (Unigram)"
        )
    if keys["model"] == "gpt2" and str(keys.get("pre")) not in PRE_TOKENIZERS:
        raise CheckpointError(
            f"{checkpoint.path} has the pre-tokenizer {keys.get('pre')!r:.80}, which Shoal doesn't know; "
            f"it supports {', '.join(PRE_TOKENIZERS)}; the model's safetensors carry their own"
        )
    if keys["model"] in ("bert", "t5"):
        return
    # For SentencePiece, add_space_prefix says the same as prepend_scheme.
    fixed = {"normalizer.lowercase": False} | (
        {} if keys["model"] == "llama" else {"metaspace.prepend_scheme": "never"}
    )
    for key, value in fixed.items():
        if keys.get(key, value) != value:
            raise CheckpointError(
                f"{checkpoint.path} has tokenizer.ggml.{key} = {keys[key]!r:.40}, which Shoal doesn't support; "
                "the model's safetensors carry their own tokenizer"
            )


def _byte_level(keys: Mapping[str, Any]) -> dict[str, Any]:
    pre = PRE_TOKENIZERS[keys["pre"]]
    splits = [{"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False} for p in pre.patterns]
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    vocabulary = {token: index for index, token in enumerate(keys["tokens"])}
    return {
        "normalizer": {"type": "NFC"} if keys.get("normalizer.nfc", pre.normalises_nfc) else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, as_bytes]},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": keys["merges"], "ignore_merges": pre.ignore_merges},
        "decoder": as_bytes,
    }


def _sentence_piece(keys: Mapping[str, Any]) -> dict[str, Any]:
    tokens, scores = keys["tokens"], keys["scores"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    # SentencePiece joins the neighbours whose union scores best; as BPE, that is every split of a token, best first.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    return _with_byte_fallback(keys, vocabulary, merges, keys.get("add_space_prefix", True))


def _gemma4(keys: Mapping[str, Any]) -> dict[str, Any]:
    """SentencePiece's spelling, with ranked merges in place of scores."""
    vocabulary = {token: index for index, token in enumerate(keys["tokens"])}
    return _with_byte_fallback(keys, vocabulary, keys["merges"], False)


_MODELS = {"gpt2": _byte_level, "llama": _sentence_piece, "gemma4": _gemma4, "bert": word_piece, "t5": unigram}


def _with_byte_fallback(
    keys: Mapping[str, Any], vocabulary: dict[str, int], merges: list[Any], adds_space: bool
) -> dict[str, Any]:
    normalizers: list[Any] = [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    decoders: list[Any] = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if adds_space:
        normalizers.insert(0, {"type": "Prepend", "prepend": "▁"})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    unknown = keys["tokens"][keys.get("unknown_token_id", 0)]
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": True, "unk_token": unknown},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _named_end_tokens(keys: Mapping[str, Any]) -> dict[str, int]:
    names = {*_END_OF_TURN_TOKENS, *(PRE_TOKENIZERS[keys["pre"]].end_tokens if keys["model"] == "gpt2" else ())}
    return {token: index for index, token in enumerate(keys["tokens"]) if token in names}


def _added_tokens(keys: Mapping[str, Any], ends: Iterable[int]) -> list[dict[str, Any]]:
    """The tokens that are matched whole in a text. `ends` are among them even where the file calls them ordinary."""
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    matched = {TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED}
    kinds = dict.fromkeys(ends, TokenType.CONTROL)
    kinds |= {index: kind for index, kind in enumerate(keys.get("token_type", [])) if kind in matched}
    return [
        {"id": index, "content": keys["tokens"][index], "special": kind != TokenType.USER_DEFINED, **plain}
        for index, kind in sorted(kinds.items())
    ]


def _post_processor(keys: Mapping[str, Any]) -> dict[str, Any]:
    """The post-processor that adds BOS and EOS."""
    by_default = keys["model"] != "gpt2" or PRE_TOKENIZERS[keys["pre"]].adds_bos
    by_default &= "bos_token_id" in keys
    adds = {"bos": keys.get("add_bos_token", by_default), "eos": keys.get("add_eos_token", False)}
    if keys["model"] == "gemma4":  # it needs BOS, though some files say that it doesn't
        adds["bos"] = by_default
    ends = [end for end in adds if adds[end]]
    frame = {end: [{"SpecialToken": {"id": end, "type_id": 0}}] if end in ends else [] for end in ("bos", "eos")}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    ids = {end: keys[f"{end}_token_id"] for end in ends}
    return {
        "type": "TemplateProcessing",
        "single": [*frame["bos"], first, *frame["eos"]],
        "pair": [first, second],
        "special_tokens": {end: {"id": end, "ids": [i], "tokens": [keys["tokens"][i]]} for end, i in ids.items()},
    }


def _tokenizer_config(
    checkpoint: Checkpoint, keys: Mapping[str, Any], named_ends: Mapping[str, int]
) -> TokenizerConfig:
    tokens = keys["tokens"]
    ends = {keys[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in keys}
    ends |= {*named_ends.values(), *(each for each in keys.get("eos_token_ids", ()) if 0 <= each < len(tokens))}
    if named_ends.keys() >= {"<|return|>", "<|call|>", "<|end|>"}:  # in Harmony, <|end|> closes one message of a reply
        ends.remove(named_ends["<|end|>"])
    ids = {name: keys.get(f"{key}_token_id", -1) for name, key in _SPECIAL_KEYS.items()}
    stored = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    return TokenizerConfig(
        frozenset(ends),
        {name: tokens[index] for name, index in ids.items() if 0 <= index < len(tokens)},
        {name: str(checkpoint.metadata[key]) for name, key in stored.items() if key in checkpoint.metadata},
        frozenset(map(int, keys.get("suppress_tokens", ()))),
    )
