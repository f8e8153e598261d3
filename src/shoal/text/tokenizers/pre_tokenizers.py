"""How each byte-level tokenizer splits text before it merges. GGUF stores only a name, in tokenizer.ggml.pre."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each splits what the one before it left
    ignore_merges: bool = False  # a piece that is in the vocabulary is not merged from its bytes
    adds_bos: bool = False  # the default where the file has no add_bos_token
    normalises_nfc: bool = False


_CONTRACTIONS = r"'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = _CONTRACTIONS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_words(digits: str) -> str:
    return rf"(?i:{_CONTRACTIONS})|{_LEAD}\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(contraction: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{contraction}|{_LEAD}{_UPPER}+{_LOWER}*{contraction}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer((_GPT2,)),
    "smollm": PreTokenizer((r"\p{N}", _GPT2)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), PreTokenizer((_by_words("{1,3}"),), True, adds_bos=True)),
    **dict.fromkeys(("smaug-bpe", "dbrx"), PreTokenizer((_by_words("{1,3}"),))),  # SmolLM3; Phi-4
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), PreTokenizer((_by_words(""),), normalises_nfc=True)),
    "tekken": PreTokenizer((_by_case("", ""),), True, adds_bos=True),  # Mistral from Nemo on
    "gpt-4o": PreTokenizer((_by_case(f"(?i:{_CONTRACTIONS})?", "{1,3}"),)),  # Phi-4-mini
}
