"""What a job's results add up to: its progress, why rows failed, and how well its labels agree with known answers."""

import re
import time
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from shoal.jobs.formats.outputs import OutputLayout
from shoal.jobs.formats.rows import JobError, find_column, listed_names, matching_columns
from shoal.jobs.store import JobStore, RowResult

_MAX_CAUSES = 1000  # a message may quote its row, so there can be as many as rows
_SHOWN_CAUSES = 5
_MAX_MESSAGE = 500
ColumnReader = Callable[[RowResult], str]


@dataclass
class Cause:
    message: str  # of the first such row
    line: int
    count: int = 0


class Causes:
    """Counts why rows failed. Messages that differ only in their numbers are one cause."""

    def __init__(self) -> None:
        self._causes: dict[str, Cause] = {}

    def add(self, line: int, message: str) -> None:
        key = re.sub(r"\d+", "0", message := message[:_MAX_MESSAGE])
        if key in self._causes or len(self._causes) < _MAX_CAUSES:
            cause = self._causes.setdefault(key, Cause(message, line))
            cause.count += 1
            if line < cause.line:
                cause.message, cause.line = message, line

    def most_common(self) -> list[Cause]:
        return sorted(map(copy, self._causes.values()), key=lambda cause: (-cause.count, cause.line))[:_SHOWN_CAUSES]


@dataclass(frozen=True)
class Progress:
    total: int = 0
    completed: int = 0
    failed: int = 0
    cut_off: int = 0
    to_finish: int = 0  # the cut-off answers that will run again under a higher limit
    labels: dict[str, int] = field(default_factory=dict)  # the rows that got each choice
    causes: list[Cause] = field(default_factory=list)  # the most common
    seconds_left: float | None = None  # for all the rows that are left


class ProgressCounter:
    """Keeps a running job's `progress`, which starts from the results in its store."""

    def __init__(self, store: JobStore, choices: Sequence[str], seconds_left: float | None = None) -> None:
        counts, self._causes, self._labels = store.counts(), Causes(), dict.fromkeys(choices, 0)
        if counts.failed or choices:
            self._count(store.results())
        self.progress = Progress(
            **asdict(counts),
            cut_off=store.count_cut_off(),
            labels=dict(self._labels),
            causes=self._causes.most_common(),
            seconds_left=seconds_left,
        )
        self._started_at, self._answered, self._to_finish = time.perf_counter(), 0, store.lines_to_finish()

    def add(self, results: Sequence[RowResult]) -> None:
        self._count(results)
        before, answered = self.progress, sum(result.status == 200 for result in results)
        self._answered += answered
        replaced = sum(result.line in self._to_finish for result in results)
        left = before.total - before.completed - before.failed + before.to_finish - len(results)
        seconds = time.perf_counter() - self._started_at
        self.progress = Progress(
            total=before.total,
            completed=before.completed + answered - replaced,
            failed=before.failed + len(results) - answered,
            cut_off=before.cut_off + sum(result.is_cut_off for result in results) - replaced,
            to_finish=before.to_finish - replaced,
            labels=dict(self._labels),
            causes=self._causes.most_common(),
            seconds_left=left * seconds / self._answered if self._answered else before.seconds_left,
        )

    def _count(self, results: Iterable[RowResult]) -> None:
        for result in results:
            if result.status != 200:
                self._causes.add(result.line, result.body["error"]["message"])
            elif self._labels:
                self._labels[result.body["answers"][0]["choice"]] += 1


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


def column_reader(metadata: Mapping[str, Any], name: str, option: str) -> ColumnReader:
    """Gives a row's value in one of the input's columns, which `option` names."""
    columns = metadata["columns"]
    if not matching_columns(name, columns):
        raise JobError(
            f"{option} is {name!r:.60}, and the input has no such column; its columns are {listed_names(columns)}"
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
