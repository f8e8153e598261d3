"""What a sheet's job asks of each row."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from shoal.jobs.formats.inputs import ReadOptions
from shoal.jobs.formats.prompts import RowPrompts
from shoal.jobs.formats.rows import JobError
from shoal.jobs.request_body import JobSettings
from shoal.jobs.sheets.survey import Table
from shoal.jobs.template import PromptTemplate, find_column, listed_names

# Each row's prompt is stored whole.
_MAX_COLUMN_USES = 8
_MAX_TEMPLATE_CHARS = 1 << 30  # over all rows


@dataclass(frozen=True)
class Task:
    """`shoal batch`'s arguments, without any that names a file."""

    model: str
    template: str
    sheet: str | None = None
    system: str | None = None
    choices: list[str] = field(default_factory=list)
    max_tokens: int | None = None
    temperature: float | None = None

    def settings(self) -> JobSettings:
        sampling = {"max_tokens": self.max_tokens, "temperature": self.temperature}
        given = {name: value for name, value in sampling.items() if value is not None}
        return JobSettings(self.system, sampling=given, choices=self.choices)

    def reading(self) -> ReadOptions:
        return ReadOptions(self.sheet)

    def check(self, tables: Sequence[Table]) -> None:
        """Raise if no job could start."""
        if not (table := next((each for each in tables if each.sheet == self.sheet), None)):
            sheets = listed_names([each.sheet or "" for each in tables])
            raise JobError(f"choose one of the file's sheets, which are {sheets}")
        self.settings()
        template = PromptTemplate(self.template)
        columns = [find_column(name, table.columns) for name in RowPrompts(template).fields]
        if template.uses.total() > _MAX_COLUMN_USES * len(set(columns)):
            raise JobError(f"the prompt has a column more than {_MAX_COLUMN_USES} times; take some out")
        if len(self.template) * table.rows > _MAX_TEMPLATE_CHARS:
            raise JobError("the prompt is too long for so many rows; move what they share to the system message")

    def continues(self, before: "Task") -> bool:
        """Whether the answers to `before` stand: only the limit on their length may differ, and only upwards."""
        is_raised = self.max_tokens is None or self.max_tokens >= (before.max_tokens or self.max_tokens + 1)
        return is_raised and replace(before, max_tokens=self.max_tokens) == self
