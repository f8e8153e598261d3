"""How each byte-level tokenizer splits text before it merges. GGUF stores only a name, in tokenizer.ggml.pre."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each splits what the one before it left
    ignore_merges: bool = False  # a piece that is in the vocabulary is not merged from its bytes
    adds_bos: bool = False  # the default where the file has no add_bos_token
    normalises_nfc: bool = False  # the default where the file has no normalizer.nfc
    end_tokens: tuple[str, ...] = ()  # these end a reply here, and mean something else in other vocabularies


# These are the models' own patterns. llama.cpp approximates those that depend on letter case.
_CONTRACTIONS = r"'s|'t|'re|'ve|'m|'ll|'d"
_CONTRACTION = f"(?i:{_CONTRACTIONS})"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = _CONTRACTIONS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_case(contraction: str, digits: str, *, among: str = "", after_symbols: str = r"\r\n/") -> str:
    upper, lower = f"[{_UPPER}{among}]", f"[{_LOWER}{among}]"
    words = f"{_LEAD}{upper}*{lower}+{contraction}|{_LEAD}{upper}+{lower}*{contraction}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[{after_symbols}]*|{_SPACES}"


_LLAMA3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_QWEN35 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_KIMI = r"[\p{Han}]+|" + _by_case(f"{_CONTRACTION}?", "{1,3}", among=r"&&[^\p{Han}]", after_symbols=r"\r\n")
_DEEPSEEK3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",  # Han, hiragana and katakana
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)

PRE_TOKENIZERS = {
    **dict.fromkeys(("gpt-2", "granite-docling"), PreTokenizer((_GPT2,))),
    "smollm": PreTokenizer((r"\p{N}", _GPT2)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "lfm2"), PreTokenizer((_LLAMA3,), True, adds_bos=True)),
    **dict.fromkeys(("smaug-bpe", "dbrx"), PreTokenizer((_LLAMA3,))),  # SmolLM3; Phi-4 and Granite 4
    "glm4": PreTokenizer((_LLAMA3,), True, end_tokens=("<|user|>", "<|observation|>")),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), PreTokenizer((_QWEN2,), normalises_nfc=True)),
    "qwen35": PreTokenizer((_QWEN35,), normalises_nfc=True),
    # Mistral from Nemo on, and Nemotron 3
    **dict.fromkeys(("tekken", "pixtral"), PreTokenizer((_by_case("", ""),), True, adds_bos=True)),
    "gpt-4o": PreTokenizer((_by_case(f"{_CONTRACTION}?", "{1,3}"),)),  # Phi-4-mini and gpt-oss
    "deepseek-v3": PreTokenizer(_DEEPSEEK3),
    # Its own tokenizer is tiktoken, which looks a whole piece up before it merges.
    "kimi-k2": PreTokenizer((_KIMI,), True, end_tokens=("[EOS]", "[EOT]")),
}
