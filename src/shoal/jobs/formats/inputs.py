"""Chooses the reader for an input file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from shoal.checkpoints.fingerprint import digest
from shoal.jobs.formats import parquet
from shoal.jobs.formats.delimited import read_delimited, read_lines
from shoal.jobs.formats.jsonl import read_jsonl
from shoal.jobs.formats.memory import MemoryRows
from shoal.jobs.formats.prompts import RowPrompts
from shoal.jobs.formats.rows import JobError, JobInput
from shoal.jobs.formats.text_files import file_encoding, open_text
from shoal.jobs.template import PromptTemplate

_UNSUPPORTED_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old or a locked Excel file",
    b"\x1f\x8b": "compressed",
    b"%PDF": "a PDF",
}
_PARQUET = b"PAR1"

Source = Path | MemoryRows


@dataclass(frozen=True)
class ReadOptions:
    sheet: str | None = None
    image_column: str | None = None

    def flags(self) -> dict[str, str]:
        """Those that are given, under their names on the command line."""
        given = {"--sheet": self.sheet, "--image-column": self.image_column}
        return {flag: value for flag, value in given.items() if value is not None}


def source_digest(source: Source) -> str:
    return digest([source]) if isinstance(source, Path) else source.digest()


def picture_folder(source: Source) -> Path:
    """Where relative paths start."""
    return source.absolute().parent if isinstance(source, Path) else Path.cwd()


def file_kind(path: Path) -> Literal["workbook", "parquet", "text"]:
    with path.open("rb") as file:
        start = file.read(4)
    for magic, kind in _UNSUPPORTED_FORMATS.items():
        if start.startswith(magic):
            raise JobError(f"{path} is {kind}; save it as xlsx, CSV or JSONL")
    if start == _PARQUET:
        return "parquet"
    return "workbook" if start == b"PK\x03\x04" or path.suffix.lower() in (".xlsx", ".xlsm") else "text"


def read_input(source: Source, template: PromptTemplate | None, options: ReadOptions | None = None) -> JobInput:
    options = options or ReadOptions()
    prompts, kind, suffix = RowPrompts(template, options.image_column), "", ""
    if isinstance(source, Path):
        kind, suffix = file_kind(source), source.suffix.lower()
        if kind == "workbook":
            from shoal.jobs.formats.workbook import read_workbook  # openpyxl takes a while to import

            return read_workbook(source, prompts, options.sheet)
    if options.sheet is not None:
        raise JobError("--sheet is for an xlsx workbook, and the input is not one; leave it out")
    if isinstance(source, MemoryRows):
        return source.read(prompts)
    if kind == "parquet":
        parquet.check_installed()
        from shoal.jobs.formats.parquet.reading import read_parquet

        return read_parquet(source, prompts)
    return _read_text(source, suffix, prompts)


def _read_text(path: Path, suffix: str, prompts: RowPrompts) -> JobInput:
    encoding = file_encoding(path)
    with open_text(path, encoding) as text:
        head = text.read(4096).lstrip()
    if suffix in (".csv", ".tsv", ".tab"):
        return read_delimited(path, encoding, prompts)
    if suffix in (".jsonl", ".ndjson", ".json") or head.startswith('{"'):
        return read_jsonl(path, encoding, prompts)
    # Excel saves tab-separated text as .txt.
    if len(prompts.fields) > 1 or (prompts.has_template and "\t" in head.partition("\n")[0]):
        return read_delimited(path, encoding, prompts)
    return read_lines(path, encoding, prompts)
