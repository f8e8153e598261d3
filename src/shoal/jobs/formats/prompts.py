"""From a row's values to its chat request."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from shoal.jobs.formats.pictures import PICTURE_KEY
from shoal.jobs.formats.rows import InputRow, JobError
from shoal.jobs.formats.text_files import DAMAGED_MESSAGE, is_damaged
from shoal.jobs.template import PromptTemplate, listed_names, missing_column_error

log = logging.getLogger(__name__)

# With more spaces than this, it is likelier to be a sentence that ends in a file's name.
_PICTURE_PATH = re.compile(r"\S+(?: \S+){0,7}\.(?:png|jpe?g|webp|gif|bmp|tiff?|heic)", re.IGNORECASE)
_MAX_PATH_CHARS = 500


class RowPrompts:
    """The template, or else the column `prompt`, with the picture that `image_column` names."""

    def __init__(self, template: PromptTemplate | None, image_column: str | None = None) -> None:
        if image_column is not None and not image_column.strip():
            raise JobError("--image-column is empty; give the name of the column that has the pictures")
        if template and not template.fields and not image_column:
            raise JobError("--template names no column, so every row would be the same; add one, as in {review}")
        self.has_template, self.image_column = template is not None, image_column
        self._template = template or PromptTemplate("{prompt}")
        self.text_fields = self._template.fields
        self.fields = list(dict.fromkeys([*self.text_fields, *filter(None, [image_column])]))
        self._unwarned = [] if image_column else list(self.text_fields)

    def missing_error(self, field: str, columns: Sequence[str]) -> JobError:
        if field not in self.text_fields:
            return JobError(
                f"--image-column is {field!r}, and there is no such column; the columns are {listed_names(columns)}"
            )
        return missing_column_error(field if self.has_template else None, columns)

    def with_request(self, row: InputRow, values: Mapping[str, str]) -> InputRow:
        """The row with its request, or with an error if it can't have one. `values` has each of `fields`."""
        prompt, picture = self._template.fill(values), self.image_column and values[self.image_column].strip()
        error = row.error
        if picture == "":
            error = error or f"it has no picture in {self.image_column}"
        if not any(value.strip() for value in values.values()):
            error = error or f"it has nothing in {', '.join(values)}"
        if is_damaged(prompt + (picture or "")):
            error = error or DAMAGED_MESSAGE
        if error:
            return replace(row, error=error)
        self._warn_of_paths(row.line, values)
        body = {"messages": [{"role": "user", "content": prompt}]}
        return replace(row, body={**body, PICTURE_KEY: picture} if picture else body)

    def _warn_of_paths(self, line: int, values: Mapping[str, str]) -> None:
        for field in self._unwarned:
            if len(value := values[field].strip()) <= _MAX_PATH_CHARS and _PICTURE_PATH.fullmatch(value):
                self._unwarned = [each for each in self._unwarned if each != field]
                log.warning(
                    "line %d has %.80r in {%s}, and the model gets only that text; "
                    "to show it the picture, add --image-column %r",
                    *(line, value, field, field),
                )
