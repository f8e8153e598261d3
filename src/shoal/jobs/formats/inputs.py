"""Chooses the reader for an input file."""

from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from shoal._host.installing import install_command
from shoal.checkpoints.checkpoint import files_digest
from shoal.jobs.formats.delimited import find_delimited, prompt_lines
from shoal.jobs.formats.reading import Reading
from shoal.jobs.formats.records import MemoryRows, read_jsonl
from shoal.jobs.formats.rows import JobError, JobInput, PromptTemplate, RowPrompts
from shoal.jobs.formats.tables import Table
from shoal.options import JobOptions
from shoal.text.encodings import declared_encoding, file_encoding, open_text, text_sample

_UNSUPPORTED_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old or a locked Excel file",
    b"\x1f\x8b": "compressed",
    b"%PDF": "a PDF",
}
_PARQUET = b"PAR1"
_APPLIES_TO = {
    "sheet": "an xlsx workbook",
    "header_row": "a CSV, TSV or xlsx file",
    "separator": "a CSV or TSV file",
    "encoding": "a text file",
}

Source = Path | MemoryRows


def source_digest(source: Source) -> str:
    return files_digest([source]) if isinstance(source, Path) else source.digest()


def picture_folder(source: Source) -> Path:
    """The folder from which the relative paths of the rows' pictures and documents start."""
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
    prompts = RowPrompts(template, options.image_column, options.document_column)
    if isinstance(source, MemoryRows):
        _allow_only(options)
        return source.read(prompts)
    match file_kind(source):
        case "parquet":
            _allow_only(options)
            check_parquet_installed()
            from shoal.jobs.formats.parquet import read_parquet

            return read_parquet(source, prompts)
        case "text" if source.suffix.lower() not in (".csv", ".tsv", ".tab"):
            return _read_text(source, options, prompts)
    return find_table(source, options, prompts).read(prompts)


def find_table(path: Path, options: JobOptions, prompts: RowPrompts | None) -> Table:
    """The table in a CSV, TSV or xlsx file, for a job or for a preview, which has no `prompts` yet."""
    if file_kind(path) != "workbook":
        return find_delimited(path, _text_reading(path, options), prompts)
    from shoal.jobs.formats.workbook import find_worksheet  # openpyxl takes a while to import

    _allow_only(options, "sheet", "header_row")
    return find_worksheet(path, Reading(options.sheet, options.header_row), prompts)


def _read_text(path: Path, options: JobOptions, prompts: RowPrompts) -> JobInput:
    reading = _text_reading(path, options)
    with open_text(path, reading.encoding) as text:
        head = text.read(4096).lstrip()
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or head.startswith('{"'):
        _allow_only(options, "encoding")
        return read_jsonl(path, reading, prompts)
    has_tabs = prompts.has_template and "\t" in head.partition("\n")[0]  # Excel saves tab-separated text as .txt
    if options.header_row or options.separator or len(prompts.fields) > 1 or has_tabs:
        return find_delimited(path, reading, prompts).read(prompts)
    return prompt_lines(path, reading, prompts.fields[0]).read(prompts)


def _text_reading(path: Path, options: JobOptions) -> Reading:
    """What the user has said about a text file, with its encoding."""
    _allow_only(options, "header_row", "separator", "encoding")
    with path.open("rb") as file:
        declared, given = declared_encoding(file.read(4)), options.encoding
    if declared and given and not given.startswith(declared.removesuffix("-sig")):
        raise JobError(
            f"`encoding` is {given}, and the file's byte order mark says {declared}; leave it out", "encoding"
        )
    if not declared and given in ("utf-16", "utf-32"):
        given += "-le"  # as Windows writes it
    encoding = declared or given or file_encoding(path)
    return Reading(None, options.header_row, options.separator, encoding, text_sample(path, encoding))


def _allow_only(options: JobOptions, *names: str) -> None:
    for name, inputs in _APPLIES_TO.items():
        if name not in names and getattr(options, name) is not None:
            raise JobError(f"`{name}` is for {inputs}, and the input is not one; leave it out", name)


def check_parquet_installed() -> None:
    if not find_spec("pyarrow"):
        raise JobError(f"Parquet needs pyarrow; run `{install_command('parquet')}`")
