"""Chooses the reader for an input file."""

from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from shoal.checkpoints.checkpoint import files_digest
from shoal.jobs.formats.records import MemoryRows, read_jsonl
from shoal.jobs.formats.rows import JobError, JobInput, PromptTemplate, RowPrompts
from shoal.jobs.formats.tables import read_delimited, read_lines
from shoal.jobs.formats.text_files import file_encoding, open_text
from shoal.options import JobOptions

_UNSUPPORTED_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old or a locked Excel file",
    b"\x1f\x8b": "compressed",
    b"%PDF": "a PDF",
}
_PARQUET = b"PAR1"

Source = Path | MemoryRows


def source_digest(source: Source) -> str:
    return files_digest([source]) if isinstance(source, Path) else source.digest()


def picture_folder(source: Source) -> Path:
    """The folder from which the relative paths of the rows' pictures start."""
    return source.absolute().parent if isinstance(source, Path) else Path.cwd()


def file_kind(path: Path, formats: str = "xlsx, CSV or JSONL") -> Literal["workbook", "parquet", "text"]:
    """`formats` are those to suggest for a file of another kind."""
    with path.open("rb") as file:
        start = file.read(4)
    for magic, kind in _UNSUPPORTED_FORMATS.items():
        if start.startswith(magic):
            raise JobError(f"{path} is {kind}; save it as {formats}")
    if start == _PARQUET:
        return "parquet"
    return "workbook" if start == b"PK\x03\x04" or path.suffix.lower() in (".xlsx", ".xlsm") else "text"


def read_input(source: Source, options: JobOptions) -> JobInput:
    template = None if options.template is None else PromptTemplate(options.template)
    prompts, kind, suffix = RowPrompts(template, options.image_column), "", ""
    if isinstance(source, Path):
        kind, suffix = file_kind(source), source.suffix.lower()
        if kind == "workbook":
            from shoal.jobs.formats.workbook import read_workbook  # openpyxl takes a while to import

            return read_workbook(source, prompts, options.sheet)
    if options.sheet is not None:
        raise JobError("`sheet` is for an xlsx workbook, and the input is not one; leave it out")
    if isinstance(source, MemoryRows):
        return source.read(prompts)
    if kind == "parquet":
        check_parquet_installed()
        from shoal.jobs.formats.parquet import read_parquet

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


def check_parquet_installed() -> None:
    if not find_spec("pyarrow"):
        raise JobError("Parquet needs pyarrow; run `pip install '.[parquet]'` in Shoal's folder")
