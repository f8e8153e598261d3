"""How an option is written as text."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Flag:
    """An option's form on the command line, in a variable or in shoal.toml."""

    help: str
    metavar: str | None = None
    name: str | None = None  # where it differs from the field's
    # How the text is read, where the field's type doesn't say. Paths in shoal.toml are relative to that file.
    form: (
        Literal["text", "path", "model", "text_or_file", "json_or_file", "csv", "pairs", "limits", "named_models"]
        | None
    ) = None
    is_secret: bool = False  # its value is kept out of error messages
