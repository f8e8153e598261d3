"""What `shoal batch` prints at its end: a trial's rows, the labels' counts and accuracy, and what to do next."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from itertools import islice
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from shoal.jobs.formats.outputs import error_message
from shoal.jobs.formats.reading import describe_lines
from shoal.jobs.formats.rows import PromptTemplate, matching_columns
from shoal.jobs.job import Job
from shoal.jobs.store import RowResult
from shoal.jobs.summary import ColumnReader, LabelSummary, column_reader, summarise

_SHOWN_ROWS = 50
_SHOWN_CHARS = 160  # of a cell
_SHOWN_COLUMNS = 2  # of the input
_MAX_MATRIX_LABELS = 8  # with more, the confusion table lists pairs


def report(job: Job, output: Path, truth: ColumnReader | None) -> None:
    """Tables go to standard output, and the rest to standard error."""
    tables, notes = Console(), Console(stderr=True, soft_wrap=True, markup=False, highlight=False, emoji=False)
    counts, limit = job.store.counts(), job.options.limit
    if limit is not None:
        tables.print(_trial_table(job, min(limit, _SHOWN_ROWS), truth))
    if job.options.choices and counts.completed:
        _print_labels(tables, summarise(job.store.results(), job.options.choices, truth), has_truth=bool(truth))
    if lines := describe_lines(job.store.metadata()):
        notes.print(lines)
    notes.print(f"wrote {output}: {counts.completed:,} rows succeeded, {counts.failed:,} failed")
    if counts.failed:
        first = next(filter(None, map(error_message, job.store.results())))
        notes.print(f"the first error is on {_printable(first)}")
        notes.print("once the cause is put right, add --retry-failed to run only the failed rows again")
    if cut_off := job.store.count_cut_off():
        notes.print(
            f"{cut_off:,} of the answers are cut off, and marked cut_off; "
            "to finish them, add --retry-failed and raise --max-tokens or --ctx-size"
        )
    if counts.pending:
        seconds = job.seconds_left()
        estimate = "" if seconds is None else f", about {timedelta(seconds=max(round(seconds), 1))} at this pace"
        notes.print(f"{counts.pending:,} of {counts.total:,} rows are left{estimate}; leave out --limit to go on")


def _trial_table(job: Job, rows: int, truth: ColumnReader | None) -> Table:
    metadata, layout = job.store.metadata(), job.layout()
    inputs = {name: column_reader(metadata, name, "--template") for name in _prompt_columns(job)[-_SHOWN_COLUMNS:]}

    def cells(result: RowResult) -> list[str]:
        answer, *_ = layout.added(result).values()
        output, confidence = str(answer or ""), ""
        if result.status != 200:
            output = f"failed: {result.body['error']['message']}"
        elif result.is_cut_off:
            output = f"cut off: {output}"
        elif isinstance(answer, list):
            output = f"{len(answer):,} numbers: {', '.join(f'{value:.3f}' for value in answer[:4])}, ..."
        elif job.options.choices:
            confidence = f"{result.body['answers'][0]['confidence']:.2f}"
        row = [str(result.line), *(read(result) for read in inputs.values()), output]
        return row + ([confidence] if job.options.choices else []) + ([truth(result)] if truth else [])

    header = [
        "line",
        *inputs,
        "output",
        *(["confidence"] if job.options.choices else []),
        *(["known"] if truth else []),
    ]
    return _table(header, map(cells, islice(job.store.results(), rows)))


def _prompt_columns(job: Job) -> list[str]:
    """The names of the input's columns that tell its rows' prompts apart."""
    template, columns = job.options.template, job.store.metadata()["columns"]
    fields = ["custom_id", "messages", "prompt"] if template is None else PromptTemplate(template).fields
    return [each for each in (job.options.image_column, *fields) if each and len(matching_columns(each, columns)) == 1]


def _print_labels(console: Console, summary: LabelSummary, *, has_truth: bool) -> None:
    def say(text: str) -> None:
        console.print(Text(_printable(text)), soft_wrap=True)

    labels, total = list(summary.counts), sum(summary.counts.values())
    rows = ([label, f"{count:,}", f"{count / total:.1%}"] for label, count in summary.counts.items())
    console.print(_table(["output", "rows", "share"], rows, numbers_from=1))
    if summary.checked:
        if len(labels) <= _MAX_MATRIX_LABELS:
            rows = ([known, *(f"{summary.confusion[known, each]:,}" for each in labels)] for known in labels)
            console.print(_table(["known \\ output", *labels], rows, numbers_from=1))
        else:
            rows = ([*pair, f"{count:,}"] for pair, count in summary.confusion.most_common())
            console.print(_table(["known", "output", "rows"], rows, numbers_from=2))
        say(
            f"accuracy {summary.correct / summary.checked:.1%} ({summary.correct:,} of {summary.checked:,}); "
            f"{summary.confident_accuracy:.1%} in the most confident half"
        )
    elif has_truth:
        say("there is no accuracy, since no answered row has one of the choices as its known answer")
    if others := summary.other_answers:
        examples = ", ".join(f"{text!r:.40}" for text, _ in others.most_common(3))
        say(f"left out of the accuracy: {others.total():,} whose known answer is none of the choices, as in {examples}")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], numbers_from: int | None = None) -> Table:
    def cell(text: str) -> Text:
        return Text(_printable(text if len(text) <= _SHOWN_CHARS else f"{text[:_SHOWN_CHARS]}..."))

    first_number = len(header) if numbers_from is None else numbers_from
    columns = (
        Column(cell(name), justify="right" if index >= first_number else "left", overflow="fold")
        for index, name in enumerate(header)
    )
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(cell, row))
    return table


def _printable(text: str) -> str:
    """On one line, and with no control codes for a terminal to obey."""
    return "".join(filter(str.isprintable, " ".join(text.split())))
