"""Fill-in-the-middle prompts, for a model whose vocabulary has the tokens for them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from shoal._errors import RequestError
from shoal.text.tokenizers.vocabulary import MAX_COUNTED_TOKENS, Vocabulary, first_tokens, last_tokens, tokens_within

# For each role: the keys under which a model's files may name its token, and the usual names to try otherwise.
_MARKERS = {
    "prefix": (
        ("fim_pre_token", "prefix_token"),
        "<|fim_prefix|> <fim_prefix> <fim-prefix> <\uff5cfim▁begin\uff5c> ▁<PRE> <PRE> <|code_prefix|> <|prefix|> "
        "<|plamo:fim_prefix|> [PREFIX]",
    ),
    "suffix": (
        ("fim_suf_token", "suffix_token"),
        "<|fim_suffix|> <fim_suffix> <fim-suffix> <\uff5cfim▁hole\uff5c> ▁<SUF> <SUF> <|code_suffix|> <|suffix|> "
        "<|plamo:fim_suffix|> [SUFFIX]",
    ),
    "middle": (
        ("fim_mid_token", "middle_token"),
        "<|fim_middle|> <fim_middle> <fim-middle> <\uff5cfim▁end\uff5c> ▁<MID> <MID> <|code_middle|> <|middle|> "
        "<|plamo:fim_middle|> [MIDDLE]",
    ),
    "repository": (("fim_rep_token",), "<|repo_name|> <|fim_repo|> <fim-repo> <repo_name> <reponame> <REPO>"),
    "file": (("fim_sep_token",), "<|file_sep|> <file_sep> <|file_separator|> <|plamo:file_separator|>"),
    "padding": (("fim_pad_token",), "<|fim_pad|> <fim_pad> <fim-pad>"),
    "end": (("eot_token",), "▁<EOT> <EOT> <|EOT|> <|endoftext|>"),
}
# A request has no field for these names. They are llama-server's, so that a model gets the same prompt as there.
_REPOSITORY_NAME, _FILE_NAME = "myproject", "filename"


def _find_markers(vocabulary: Vocabulary) -> dict[str, int]:
    named, found = vocabulary.config.special_tokens, {}
    for role, (keys, spellings) in _MARKERS.items():
        names = [*(named[key] for key in keys if key in named), *spellings.split()]
        if ids := [token for token in map(vocabulary.token_id, names) if token is not None]:
            found[role] = ids[0]
    return found


def can_infill(vocabulary: Vocabulary) -> bool:
    return _find_markers(vocabulary).keys() >= {"prefix", "suffix", "middle"}


@dataclass(frozen=True)
class InfillPrompt:
    tokens: list[int]
    truncated: bool


class Infill:
    """Builds prompts from the text around a gap. A marker's name inside that text is tokenised as plain text."""

    def __init__(self, vocabulary: Vocabulary, field: str) -> None:
        """Raises `RequestError`, which names the request's `field`, if the model has no fill-in-the-middle tokens."""
        if not can_infill(vocabulary):
            raise RequestError(
                f"{field} needs a model with fill-in-the-middle tokens, and this one has none; use a code model such "
                "as Qwen2.5-Coder",
                field,
            )
        self._vocabulary, self._markers = vocabulary, _find_markers(vocabulary)
        self.stop_tokens = list(self._markers.values())  # a model marks the gap's end with one of them
        names = [vocabulary.piece(token).decode(errors="replace") for token in self.stop_tokens]
        # Qwen's markers are not special tokens, so the tokenizer would match them in any text.
        splits = (f"(?<={re.escape(name[:-1])})(?={re.escape(name[-1])})" for name in names if len(name) > 1)
        self._inside_marker = re.compile("|".join(splits) or "(?!)")
        self._bos = [token for token in vocabulary.encode("")[:1] if token == vocabulary.encode("a")[0]]

    def prompt(self, prefix: str, suffix: str, limit: int = MAX_COUNTED_TOKENS) -> list[int]:
        """Raises `ContextError` if the prefix or the suffix has far more than `limit` tokens."""
        before, after = tokens_within(self._encode, prefix, limit), tokens_within(self._encode_suffix, suffix, limit)
        return self._bos + self._around_gap(before, after)

    def repository_prompt(self, prefix: str, suffix: str, files: Sequence[tuple[str, str]], limit: int) -> InfillPrompt:
        """A prompt of about `limit` tokens at most, which starts with other `files`, each a name and a text.

        To make it fit, whole files are dropped, starting with the first, and then the text furthest from the gap.
        """
        head = self._bos + self._heading("repository", _REPOSITORY_NAME)
        heading = self._heading("file", _FILE_NAME)
        before, after = last_tokens(self._encode, prefix, limit), first_tokens(self._encode_suffix, suffix, limit)
        room = max(0, limit - len(head) - len(heading) - 3)
        truncated = len(before) + len(after) > room
        after = after[: max(room // 4, room - len(before))]
        before = before[max(0, len(before) + len(after) - room) :]
        room -= len(before) + len(after)
        others: list[int] = []
        for name, text in reversed(files):
            tokens = first_tokens(partial(self._heading, "file"), name, room) or self._encode("\n\n--- snippet ---\n\n")
            tokens += first_tokens(self._encode, text, room)
            if len(tokens) + len(others) > room:
                truncated = True
                break
            others = tokens + others
        return InfillPrompt(head + others + heading + self._around_gap(before, after), truncated)

    def _around_gap(self, before: list[int], after: list[int]) -> list[int]:
        prefix, suffix, middle = (self._markers[role] for role in ("prefix", "suffix", "middle"))
        if self._vocabulary.piece(prefix) == b"[PREFIX]":  # Mistral's models read the suffix first, and no middle
            return [suffix, *after, prefix, *before]
        return [prefix, *before, suffix, *after, middle]

    def _heading(self, role: str, name: str) -> list[int]:
        return [self._markers[role], *self._encode(name + "\n")] if role in self._markers else []

    def _encode_suffix(self, text: str) -> list[int]:
        return self._encode(text, starts_text=False)

    def _encode(self, text: str, *, starts_text: bool = True) -> list[int]:
        def plain(text: str) -> list[int]:
            return self._vocabulary.encode(text, add_special=False, parse_special=False)

        tokens: list[int] = []
        for piece in self._inside_marker.split(text):
            # SentencePiece adds a space before a text. To avoid that, start with a character that merges with nothing,
            # and drop its tokens.
            lead = "☺" if self._vocabulary.strips_first_space and (tokens or not starts_text) else ""
            tokens += plain(lead + piece)[len(plain(lead)) :] if lead else plain(piece)
        return tokens
