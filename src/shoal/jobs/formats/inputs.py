"""Chooses the reader for an input file."""

from pathlib import Path

from shoal.jobs.formats.delimited import read_delimited, read_lines
from shoal.jobs.formats.jsonl import read_jsonl
from shoal.jobs.formats.rows import JobError, JobInput
from shoal.jobs.formats.text_files import file_encoding, open_text
from shoal.jobs.template import PromptTemplate

_UNSUPPORTED_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old or a locked Excel file",
    b"\x1f\x8b": "compressed",
    b"%PDF": "a PDF",
    b"PAR1": "a Parquet file",
}


def read_input(path: Path, template: PromptTemplate | None) -> JobInput:
    with path.open("rb") as file:
        start, suffix = file.read(4), path.suffix.lower()
    for magic, kind in _UNSUPPORTED_FORMATS.items():
        if start.startswith(magic):
            raise JobError(f"{path} is {kind}; save it as xlsx, CSV or JSONL")
    if start == b"PK\x03\x04" or suffix in (".xlsx", ".xlsm"):
        from shoal.jobs.formats.workbook import read_workbook  # openpyxl takes a while to import

        return read_workbook(path, template)
    encoding = file_encoding(path)
    with open_text(path, encoding) as text:
        head = text.read(4096).lstrip()
    if suffix in (".csv", ".tsv", ".tab"):
        return read_delimited(path, encoding, template)
    if suffix in (".jsonl", ".ndjson", ".json") or head.startswith('{"'):
        return read_jsonl(path, encoding, template)
    # Excel saves tab-separated text as .txt.
    if template and (len(template.fields) > 1 or "\t" in head.partition("\n")[0]):
        return read_delimited(path, encoding, template)
    return read_lines(path, encoding, template)
