"""What a job's labels add up to, and how well they agree with a column of known answers."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal.jobs.formats.outputs import OutputLayout
from shoal.jobs.formats.rows import JobError
from shoal.jobs.storage.job_store import RowResult
from shoal.jobs.template import find_column, listed_names, matching_columns

ColumnReader = Callable[[RowResult], str]


@dataclass(frozen=True)
class LabelSummary:
    counts: dict[str, int]  # for each choice, in their order
    confusion: Counter[tuple[str, str]]  # by (known answer, output), for the rows whose known answer is a choice
    confident_accuracy: float | None  # of the most confident half of those rows
    other_answers: Counter[str]  # known answers that are none of the choices; their rows are left out

    @property
    def checked(self) -> int:
        return self.confusion.total()

    @property
    def correct(self) -> int:
        return sum(count for (known, output), count in self.confusion.items() if known == output)


def column_reader(metadata: Mapping[str, Any], name: str, flag: str) -> ColumnReader:
    """Gives a row's value in one of the input's columns, which `flag` names."""
    columns = metadata["columns"]
    if not matching_columns(name, columns):
        raise JobError(
            f"{flag} is {name!r:.60}, and the input has no such column; its columns are {listed_names(columns)}"
        )
    index, layout = find_column(name, columns), OutputLayout(metadata)
    return lambda result: layout.cells(result)[index].text


def summarise(results: Iterable[RowResult], choices: Sequence[str], truth: ColumnReader | None = None) -> LabelSummary:
    """A known answer matches a choice whatever its letter case and outer spaces. An empty one is no answer."""
    labels = {choice.strip().casefold(): choice for choice in choices} | {choice: choice for choice in choices}
    counts, confidences, is_right = dict.fromkeys(choices, 0), array("d"), array("b")
    confusion, others = Counter[tuple[str, str]](), Counter[str]()
    for result in results:
        if result.status != 200:
            continue
        answer = result.body["answers"][0]
        counts[answer["choice"]] += 1
        if not (text := truth(result).strip() if truth else ""):
            continue
        if known := labels.get(text) or labels.get(text.casefold()):
            confusion[known, answer["choice"]] += 1
            confidences.append(answer["confidence"])
            is_right.append(known == answer["choice"])
        else:
            others[text] += 1
    half = np.argsort(np.negative(confidences), kind="stable")[: (len(confidences) + 1) // 2]
    return LabelSummary(counts, confusion, float(np.take(is_right, half).mean()) if is_right else None, others)
