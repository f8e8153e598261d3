"""Builds a tokenizer from a GGUF file's metadata, by writing it out in the format of tokenizer.json."""

import base64
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import tokenizers
from gguf import TokenType

from shoal._errors import CheckpointError, first_line
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.text.tokenizers.vocabulary import TokenizerConfig, Vocabulary


@dataclass(frozen=True)
class _PreTokenizer:
    """How a byte-level tokenizer splits text before it merges. GGUF stores only a name, in tokenizer.ggml.pre."""

    patterns: tuple[str, ...]  # applied in turn
    ignore_merges: bool = False  # a piece that is in the vocabulary becomes that token without any merging
    adds_bos: bool = False  # the default if the file has no add_bos_token
    normalises_nfc: bool = False  # the default if the file has no normalizer.nfc
    end_tokens: tuple[str, ...] = ()  # these end a reply in this vocabulary, but not in others


# These are the models' own patterns. llama.cpp approximates those that depend on letter case.
_CONTRACTIONS = r"'s|'t|'re|'ve|'m|'ll|'d"
_CONTRACTION = f"(?i:{_CONTRACTIONS})"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = _CONTRACTIONS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _case_aware_pattern(contraction: str, digits: str, *, among: str = "", after_symbols: str = r"\r\n/") -> str:
    upper, lower = f"[{_UPPER}{among}]", f"[{_LOWER}{among}]"
    words = f"{_LEAD}{upper}*{lower}+{contraction}|{_LEAD}{upper}+{lower}*{contraction}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[{after_symbols}]*|{_SPACES}"


_LLAMA3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_QWEN35 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_O200K = _case_aware_pattern(f"{_CONTRACTION}?", "{1,3}")
_KIMI = r"[\p{Han}]+|" + _case_aware_pattern(f"{_CONTRACTION}?", "{1,3}", among=r"&&[^\p{Han}]", after_symbols=r"\r\n")
_DEEPSEEK3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",  # Han, hiragana and katakana
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)

_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
# Cased letters, without Armenian's and Georgian's lower case, and some that are rare.
_CASED = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8a}\x{2d00}-\x{2d2d}"
    r"\x{a790}-\x{ab68}\x{10570}-\x{105bc}\x{16e40}-\x{1df1e}]]"
)
_DEEPSEEK_SYMBOLS = "[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]"

_PRE_TOKENIZERS = {
    **dict.fromkeys(("gpt-2", "granite-docling", "phi-2", "mellum", "gigachat", "exaone4"), _PreTokenizer((_GPT2,))),
    **dict.fromkeys(("mpt", "olmo", "modern-bert"), _PreTokenizer((_GPT2,), normalises_nfc=True)),
    # refact is Granite 3's too.
    **dict.fromkeys(
        ("smollm", "refact", "starcoder", "command-r", "codeshell", "minerva-7b", "mellum2"),
        _PreTokenizer((r"\p{N}", _GPT2)),
    ),
    "falcon": _PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "deepseek-coder": _PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    "deepseek-llm": _PreTokenizer((r"[\r\n]", rf"\s?{_CASED}+", rf"\s?{_DEEPSEEK_SYMBOLS}+", r"\s+$", _CJK, r"\p{N}+")),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3", "lfm2", "falcon3", "midm-2.0"),
        _PreTokenizer((_LLAMA3,), True, adds_bos=True),
    ),
    "minicpm5": _PreTokenizer((r"\p{N}{1,3}", _LLAMA3), True),
    "laguna": _PreTokenizer((r"\n+", _QWEN2), end_tokens=("</assistant>",)),
    **dict.fromkeys(("smaug-bpe", "dbrx"), _PreTokenizer((_LLAMA3,))),  # SmolLM3; Phi-4 and Granite 4
    **dict.fromkeys(("glm4", "glm5"), _PreTokenizer((_LLAMA3,), True, end_tokens=("<|user|>", "<|observation|>"))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _PreTokenizer((_QWEN2,), normalises_nfc=True)),
    "qwen35": _PreTokenizer((_QWEN35,), normalises_nfc=True),
    # Mistral from Nemo on, and Nemotron 3
    **dict.fromkeys(("tekken", "pixtral"), _PreTokenizer((_case_aware_pattern("", ""),), True, adds_bos=True)),
    **dict.fromkeys(("gpt-4o", "llama4"), _PreTokenizer((_O200K,))),  # Phi-4-mini, gpt-oss and Muse Glimmer
    "minimax-m2": _PreTokenizer((_O200K,), normalises_nfc=True),
    "deepseek-v3": _PreTokenizer(_DEEPSEEK3),
    # Kimi's own tokenizer is tiktoken, which looks a whole piece up before it merges.
    "kimi-k2": _PreTokenizer((_KIMI,), True, end_tokens=("[EOS]", "[EOT]")),
}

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

_WORD_START = "▁"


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
        source = json.dumps(description, ensure_ascii=False, check_circular=False, separators=(",", ":"))
        return Vocabulary(
            tokenizers.Tokenizer.from_str(source), _tokenizer_config(checkpoint, keys, named_ends), source
        )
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
    if keys["model"] == "gpt2" and str(keys.get("pre")) not in _PRE_TOKENIZERS:
        raise CheckpointError(
            f"{checkpoint.path} has the pre-tokenizer {keys.get('pre')!r:.80}, which Shoal doesn't know; "
            f"it supports {', '.join(_PRE_TOKENIZERS)}; use the model's safetensors instead"
        )
    if keys["model"] in ("bert", "t5"):
        return
    required: dict[str, object] = {"normalizer.lowercase": False}
    if keys["model"] != "llama":  # SentencePiece's add_space_prefix already says what prepend_scheme does
        required["metaspace.prepend_scheme"] = "never"
    for key, value in required.items():
        if keys.get(key, value) != value:
            raise CheckpointError(
                f"{checkpoint.path} has tokenizer.ggml.{key} = {keys[key]!r:.40}, which Shoal doesn't support; "
                "use the model's safetensors instead"
            )


def _byte_level(keys: Mapping[str, Any]) -> dict[str, Any]:
    pre = _PRE_TOKENIZERS[keys["pre"]]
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
    # SentencePiece merges the pair whose result has the best score. The same as BPE merges: every way to split each
    # token in two, in order of the token's score.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    return _with_byte_fallback(keys, vocabulary, merges, keys.get("add_space_prefix", True))


def _gemma4(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Gemma 4 spells tokens as SentencePiece does, but has ranked merges in place of scores."""
    vocabulary = {token: index for index, token in enumerate(keys["tokens"])}
    return _with_byte_fallback(keys, vocabulary, keys["merges"], False)


def _word_piece(keys: Mapping[str, Any]) -> dict[str, Any]:
    """GGUF marks the pieces that start a word with ▁, whereas WordPiece marks the other pieces with ##."""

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


def _unigram(keys: Mapping[str, Any]) -> dict[str, Any]:
    """XLM-RoBERTa's tokenizer, which GGUF calls t5."""
    tokens, table = keys["tokens"], bytes(value & 255 for value in keys.get("precompiled_charsmap", ()))
    scheme = "always" if keys.get("add_space_prefix", True) else "never"
    metaspace = {"type": "Metaspace", "replacement": _WORD_START, "prepend_scheme": scheme, "split": True}
    splits = [{"type": "WhitespaceSplit"}] if keys.get("remove_extra_whitespaces", True) and scheme == "always" else []
    first, last = keys.get("bos_token_id", 0), keys.get("eos_token_id", 2)
    processor = {"type": "RobertaProcessing", "trim_offsets": False, "add_prefix_space": False}
    pieces = list(zip(tokens, keys["scores"], strict=True))
    normalizer = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()}
    return {
        "normalizer": normalizer if table else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, metaspace]},
        "model": {"type": "Unigram", "vocab": pieces, "unk_id": keys.get("unknown_token_id", 3)},
        "decoder": metaspace,
        "post_processor": processor | {"cls": [tokens[first], first], "sep": [tokens[last], last]},
    }


_MODELS = {"gpt2": _byte_level, "llama": _sentence_piece, "gemma4": _gemma4, "bert": _word_piece, "t5": _unigram}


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
    names = {*_END_OF_TURN_TOKENS, *(_PRE_TOKENIZERS[keys["pre"]].end_tokens if keys["model"] == "gpt2" else ())}
    return {token: index for index, token in enumerate(keys["tokens"]) if token in names}


def _added_tokens(keys: Mapping[str, Any], ends: Iterable[int]) -> list[dict[str, Any]]:
    """The tokens that are matched whole in a text. They include `ends`, even if the file marks those as normal."""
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
    by_default = "bos_token_id" in keys and (keys["model"] != "gpt2" or _PRE_TOKENIZERS[keys["pre"]].adds_bos)
    adds = {"bos": keys.get("add_bos_token", by_default), "eos": keys.get("add_eos_token", False)}
    if keys["model"] == "gemma4":  # Gemma 4 needs BOS, though some of its files say otherwise
        adds["bos"] = by_default
    ends = [end for end in adds if adds[end]]
    added = {end: [{"SpecialToken": {"id": end, "type_id": 0}}] if end in ends else [] for end in ("bos", "eos")}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    ids = {end: keys[f"{end}_token_id"] for end in ends}
    return {
        "type": "TemplateProcessing",
        "single": [*added["bos"], first, *added["eos"]],
        "pair": [*added["bos"], first, *added["eos"], second, *added["eos"]],  # as ModernBERT's rerankers have it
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
