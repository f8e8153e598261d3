"""Turns the lines under a table's header into rows, and counts what becomes of every line."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, replace

from shoal.jobs.formats.reading import LineCounts, Reading
from shoal.jobs.formats.rows import Cell, InputRow, JobInput, RowPrompts, TableLine, find_column, matching_columns
from shoal.text.encodings import replace_invalid


class Table:
    """A table under one reading. `columns` and `counts` are complete once `rows`, which can run once, has ended."""

    def __init__(self, reading: Reading, header: TableLine, lines: Iterable[TableLine]) -> None:
        """`lines` start at the header, or at the file's start if it has none."""
        self.reading, self.columns = replace(reading, header_row=header.number), list(header.texts)
        self.counts = LineCounts(above_header=max(header.number - 1, 0))
        self._header, self._lines = header, lines

    def rows(self) -> Iterator[TableLine]:
        """Each has one cell for each column so far."""
        header, counts = self._header, self.counts
        for line in self._lines:
            if line.number == header.number or (header.number and header.filled > 1 and line.names == header.names):
                counts.header += line.span
            elif not (line.filled or line.error):
                counts.empty += line.span
            else:
                counts.rows += 1
                if line.span > 1:
                    counts.continued += line.span - 1
                    counts.first_continued_row = counts.first_continued_row or line.number
                yield self._row(line)

    def read(self, prompts: RowPrompts) -> JobInput:
        indexes = {field: find_column(field, self.columns) for field in prompts.fields}
        ids = [next(iter(matching_columns(name, self.columns)), None) for name in ("custom_id", "id")]

        def with_request(line: TableLine) -> InputRow:
            cells = line.cells
            values = {field: re.sub(r"\r\n?", "\n", cells[index].text) for field, index in indexes.items()}
            source = [astuple(cell) if cell.number is not None else replace_invalid(cell.text) for cell in cells]
            id, label = (None if index is None else replace_invalid(cells[index].text).strip() or None for index in ids)
            row = InputRow(line.number, json.dumps(source), id, error=line.error, label=label)
            return prompts.with_request(row, values)

        return JobInput("table", self.columns, map(with_request, self.rows()), self.reading, self.counts)

    def _row(self, line: TableLine) -> TableLine:
        """In a text file, a value beyond the header's last cell means that the line was split in the wrong places."""
        width, most, error = len(line.texts), len(self._header.cells), line.error
        if self.reading.separator and width > most:
            advice = "put quotes around any value with the separator in it"
            error = error or f"it has {width} values and the header has {most}; {advice}"
        self.columns.extend([""] * (width - len(self.columns)))
        cells = [*line.cells[: len(self.columns)], *[Cell("")] * (len(self.columns) - len(line.cells))]
        return TableLine(line.number, cells, error, line.span)


def parse_cells(source: str) -> Sequence[Cell]:
    """The cells in a table row's stored `source`."""
    return [Cell(each) if isinstance(each, str) else Cell(*each) for each in json.loads(source)]
