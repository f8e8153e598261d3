"""Tells what kind of file an input is."""

from pathlib import Path

from shoal.jobs.formats.delimited import read_delimited, read_lines
from shoal.jobs.formats.jsonl import read_jsonl
from shoal.jobs.formats.rows import Input, JobError
from shoal.jobs.formats.text_files import encoding_of, open_text
from shoal.jobs.template import Template

_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old or a locked Excel file",
    b"\x1f\x8b": "compressed",
    b"%PDF": "a PDF",
    b"PAR1": "a Parquet file",
}


def read_input(path: Path, template: Template | None) -> Input:
    with path.open("rb") as file:
        start, ending = file.read(4), path.suffix.lower()
    for mark, kind in _OTHER_FORMATS.items():
        if start.startswith(mark):
            raise JobError(f"{path} is {kind}; save it as xlsx, CSV or JSONL")
    if start == b"PK\x03\x04" or ending in (".xlsx", ".xlsm"):
        from shoal.jobs.formats.workbook import read_workbook  # openpyxl takes a while to import

        return read_workbook(path, template)
    encoding = encoding_of(path)
    with open_text(path, encoding) as text:
        opening = text.read(4096).lstrip()
    if ending in (".csv", ".tsv", ".tab"):
        return read_delimited(path, encoding, template)
    if ending in (".jsonl", ".ndjson", ".json") or opening.startswith('{"'):
        return read_jsonl(path, encoding, template)
    # Excel saves tab-separated text as .txt.
    if template and (len(template.fields) > 1 or "\t" in opening.partition("\n")[0]):
        return read_delimited(path, encoding, template)
    return read_lines(path, encoding, template)
