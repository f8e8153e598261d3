"""Prompt templates, and how their fields are matched to columns."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence

from shoal.jobs.formats.rows import JobError

# A field has no quote in it, so a template can show JSON as it is.
_FIELD = r"\{([^{}\"\n]*[^{}\"\s][^{}\"\n]*)\}"


def normalise_name(name: str) -> str:
    """A column's name without its letter case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", unicodedata.normalize("NFKC", name).casefold())


def matching_columns(field: str, columns: Sequence[str]) -> list[int]:
    """The columns that a field may mean: those with exactly its name, or else those that match once normalised."""
    exact = [index for index, name in enumerate(columns) if name == field]
    return exact or [index for index, name in enumerate(columns) if normalise_name(name) == normalise_name(field)]


def find_column(field: str, columns: Sequence[str]) -> int:
    found = matching_columns(field, columns)
    if len(found) > 1:
        names = " and ".join(f"{columns[index]!r:.60} (column {index + 1})" for index in found[:3])
        raise JobError(f"{{{field}}} could mean {names}; rename one")
    if not found:
        raise missing_column_error(field, columns)
    return found[0]


def listed_names(names: Sequence[str]) -> str:
    return ", ".join(f"{name!r:.60}" for name in names[:30] if name) or "none"


def missing_column_error(field: str | None, columns: Sequence[str]) -> JobError:
    """`field` is None when there is no template, and so the missing column is `prompt`."""
    names = listed_names(columns)
    if field is None:
        return JobError(
            f'no column is named prompt, so give --template, as in "Classify: {{review}}"; the columns are {names}'
        )
    return JobError(f"--template has {{{field}}}, and the input has no such column; its columns are {names}")


class PromptTemplate:
    """`{name}` is a column's value. In a template with `{{`, each doubled brace stands for one."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._pattern = re.compile(rf"\{{\{{|\}}\}}|{_FIELD}" if "{{" in text else _FIELD)
        self.uses = Counter(match[1] for match in self._pattern.finditer(text) if match[1])
        self.fields = list(self.uses)

    def fill(self, values: Mapping[str, str]) -> str:
        return self._pattern.sub(lambda match: values[match[1]] if match[1] else match[0][0], self._text)
