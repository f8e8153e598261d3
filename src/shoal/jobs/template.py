"""Prompt templates, and how their fields find columns."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

from shoal.jobs.formats.rows import JobError

# A field has no quote in it, so a template can show JSON as it is.
_FIELD = r"\{([^{}\"\n]*[^{}\"\s][^{}\"\n]*)\}"


def plain(name: str) -> str:
    """A column's name without its letter case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", unicodedata.normalize("NFKC", name).casefold())


def matches(field: str, columns: Sequence[str]) -> list[int]:
    """The columns that a field may mean: those with its very name, if there are any."""
    exact = [index for index, name in enumerate(columns) if name == field]
    return exact or [index for index, name in enumerate(columns) if plain(name) == plain(field)]


def column_of(field: str, columns: Sequence[str]) -> int:
    found = matches(field, columns)
    if len(found) > 1:
        names = " and ".join(f"{columns[index]!r:.60} (column {index + 1})" for index in found[:3])
        raise JobError(f"{{{field}}} could mean {names}; rename one")
    if not found:
        raise missing(field, columns)
    return found[0]


def missing(field: str | None, columns: Sequence[str]) -> JobError:
    names = ", ".join(f"{name!r:.60}" for name in columns[:30] if name) or "none"
    if field is None:
        return JobError(
            f'no column is named prompt, so give --template, as in "Classify: {{review}}"; the columns are {names}'
        )
    return JobError(f"--template has {{{field}}}, and the input has no such column; its columns are {names}")


class Template:
    """`{name}` is a column's value. In a template with `{{`, each doubled brace stands for one."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._pattern = re.compile(rf"\{{\{{|\}}\}}|{_FIELD}" if "{{" in text else _FIELD)
        self.fields = list(dict.fromkeys(match[1] for match in self._pattern.finditer(text) if match[1]))
        if not self.fields:
            raise JobError("--template names no column, so every row would be the same; add one, as in {review}")

    def fill(self, values: Mapping[str, str]) -> str:
        return self._pattern.sub(lambda match: values[match[1]] if match[1] else match[0][0], self._text)
