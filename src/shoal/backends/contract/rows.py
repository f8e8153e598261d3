"""Checks a step's spans, and says what each of its rows is."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from shoal.backends.contract.layout import MAX_SAVES, CacheLayout
from shoal.backends.contract.spans import Span
from shoal.checkpoints.blocks import Floats
from shoal.models.readouts import Classify
from shoal.models.spec import ModelSpec


def check_span(span: Span, context: int, layout: CacheLayout) -> int:
    """How many entries of each page table a span uses. Kernels index with its numbers, so a stage checks it first.

    The page numbers themselves are left to the stage, which checks them all at once.
    """
    count = len(span.tokens)
    end = span.start + count
    pages = -(-end // layout.page_size)
    has_pages = len(span.pages) == len(layout.groups) and all(len(table) >= pages for table in span.pages)
    if not (0 <= span.start < end <= context and has_pages):
        raise ValueError(f"positions {span.start} to {end} lie outside the context or the span's pages")
    edges = [0, *(edge for each in span.images for edge in (each.offset, each.offset + len(each.rows))), count]
    if edges != sorted(edges):
        raise ValueError("a picture's rows lie outside their span, or out of order")
    if span.readout and not 0 <= span.readout.rows <= count:
        raise ValueError(f"a readout has {span.readout.rows} rows in a span of {count}")
    if span.coordinates is not None and span.coordinates.shape != (count, 3):
        raise ValueError(f"a span of {count} tokens has coordinates in shape {span.coordinates.shape}")
    if layout.state_slots:
        _check_state(span, layout.state_slots)
    return pages


def _check_state(span: Span, slots: int) -> None:
    if not span.state or (span.state.source is None) != (span.start == 0) or len(span.state.saves) > MAX_SAVES:
        raise ValueError(f"a span needs a state to start from unless it starts at 0, and at most {MAX_SAVES} saves")
    counts = [1, *(count for count, _ in span.state.saves), len(span.tokens)]
    used = [span.state.source or 0, *(slot for _, slot in span.state.saves)]
    if counts != sorted(counts) or not all(0 <= slot < slots for slot in used):
        raise ValueError(f"a state is saved outside its span, or a slot lies outside 0 to {slots - 1}")


def rows_read(spans: Sequence[Span]) -> list[int]:
    """The indices, among a step's tokens, of the rows that readouts read."""
    rows: list[int] = []
    end = 0
    for span in spans:
        end += len(span.tokens)
        if span.readout:
            rows += range(end - span.readout.rows, end)
    return rows


def row_adapters(spans: Sequence[Span], *, read_only: bool = False) -> list[int | None]:
    """The adapter of each of a step's tokens, or of each row that a readout reads."""
    adapters: list[int | None] = []
    for span in spans:
        adapters += [span.adapter] * ((span.readout.rows if span.readout else 0) if read_only else len(span.tokens))
    return adapters


def position_rows(spans: Sequence[Span], spec: ModelSpec) -> list[int]:
    """Each token's row in a table of learned positions."""
    has_types, rows = isinstance(spec.readout, Classify) and spec.readout.has_token_types, list[int]()
    for span in spans:
        end = second = span.start + len(span.tokens)
        if has_types and span.readout and span.start < span.readout.second_text < end:
            second = span.readout.second_text
        rows += [*range(span.start, second), *range(spec.context + second, spec.context + end)]
    return rows


def rope_coordinates(spans: Sequence[Span]) -> NDArray[np.int32]:
    """[tokens, 3] for a step."""
    positions = [position for span in spans for position in range(span.start, span.start + len(span.tokens))]
    coordinates, first = np.array(positions, np.int32)[:, None].repeat(3, axis=1), 0
    for span in spans:
        if span.coordinates is not None:
            coordinates[first : first + len(span.tokens)] = span.coordinates
        first += len(span.tokens)
    return coordinates


def image_rows(spans: Sequence[Span]) -> Iterator[tuple[int, Floats]]:
    """The rows of a step's pictures, each run with the index of its first token."""
    first = 0
    for span in spans:
        for image in span.images:
            yield first + image.offset, image.rows
        first += len(span.tokens)


def visible_ends(span: Span, *, bidirectional_pictures: bool) -> list[int]:
    """For each of a decoder's tokens, the position after the last that it sees."""
    ends = list(range(span.start + 1, span.start + len(span.tokens) + 1))
    for image in span.images if bidirectional_pictures else ():
        stop = image.offset + len(image.rows)
        ends[image.offset : stop] = [span.start + stop] * len(image.rows)
    return ends
