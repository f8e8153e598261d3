import codecs
import datetime
import json

import openpyxl
import pytest

from shoal.jobs.formats.inputs import read_input
from shoal.jobs.formats.rows import JobError, PromptTemplate
from shoal.options import JobOptions

CLEAN = 'id,Review text,stars\n007,"Très bon, ""vraiment""",1.50\n8,"two\nlines — €5",\n'
PROMPTS = ['007 Très bon, "vraiment" 1.50', "8 two\nlines — €5 "]
TEMPLATE = "{id} {review text} {stars}"


def read(tmp_path, name, content, template=TEMPLATE, **options):
    """Each row's prompt, or its line and error."""
    if content is not None:
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    rows = read_input(tmp_path / name, JobOptions(template=template, **options)).rows
    return [(row.line, row.error) if row.error else row.body["messages"][0]["content"] for row in rows]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        codecs.BOM_UTF8 + CLEAN.encode(),
        *(CLEAN.encode(encoding) for encoding in ("utf-16", "utf-16-le", "utf-16-be", "cp1252")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r")),
        *(CLEAN.replace(",", mark).replace(f"bon{mark}", "bon,") for mark in (";", "\t", "|", ", ")),
        "sep=;\n" + CLEAN.replace(",", ";").replace("bon;", "bon,"),
        "Reviews of 2026,,\n\n" + CLEAN.replace("1.50\n", "1.50\n,,\n\n") + "\n,,",
        CLEAN.replace("id,Review text,stars", " ID ,REVIEW_TEXT,Stars "),
        CLEAN.replace("1.50\n", "1.50\nid,Review text,stars\n"),
    ],
)
def test_a_csv_as_people_save_it_gives_the_clean_files_prompts(tmp_path, content):
    assert read(tmp_path, "a.csv", content) == PROMPTS


def test_a_bad_line_of_a_csv_fails_alone(tmp_path):
    content = 'id,review\n1,é ok\n2,"never closed\n3,fine é\n4,a,b\n5,\n'.encode() + b"6,\xff\n7,last"
    rows = read(tmp_path, "a.csv", content, "{review}")
    assert [row if isinstance(row, str) else row[0] for row in rows] == ["é ok", 3, "fine é", 5, 6, 7, "last"]
    assert "3 values and the header has 2" in rows[3][1]


def test_commas_and_quotes_are_text_where_nothing_needs_them(tmp_path):
    assert read(tmp_path, "a.csv", 'prompt\nGood, cheap\n"a, b"\n"Wow" I said\n', None) == [
        "Good, cheap",
        "a, b",
        '"Wow" I said',
    ]
    assert read(tmp_path, "a.tsv", 'n\tprompt\n1\t"Wow" I said\n', None) == ['"Wow" I said']
    assert read(tmp_path, "a.txt", 'a, "b"\r\n\r\n c\n', "<{line}>") == ['<a, "b">', "< c>"]


def test_records_keep_their_values_as_written(tmp_path):
    lines = [
        '{"ID": 1.50, "review_text": {"a": [1]}, "stars": null}',
        "",
        "{oops",
        "[1]",
        '{"id": 1}',
        '{"id": 1, "id": 2}',
    ]
    rows = read(tmp_path, "a.jsonl", "\r\n".join(lines).encode("utf-16"))
    assert [rows[0], *(row[0] for row in rows[1:])] == ['1.50 {"a": [1]} ', 3, 4, 5, 6]


def test_a_workbooks_values_are_those_that_its_author_saw(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("data")
    cases = [
        (42, "00000", "00042"),
        (0.155, "0%", "15.5%"),
        (1234.5, '"$"#,##0.00', "$1,234.50"),
        (0.1 + 0.2, "General", "0.3"),
        (12345678901234, "General", "12345678901234"),
        (datetime.datetime(2026, 2, 1), "dd/mm/yyyy", "2026-02-01"),
        (True, "General", "TRUE"),
        ("a_x000D_\nb", "General", "a\nb"),
    ]
    sheet["B1"], sheet["B3"], sheet["C3"] = "Title", "Value ", "other"
    for row, (value, format, _) in enumerate([*cases, ("=1+1", "General", "")], 5):
        sheet.cell(row, 2, value).number_format = format
    book.save(tmp_path / "a.xlsx")
    *good, formula = read(tmp_path, "a.xlsx", None, "{value}")
    assert good == [text for _, _, text in cases] and "no saved value" in formula[1]
    book.copy_worksheet(sheet)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(JobError, match="'data' and 'data Copy' both have"):
        read(tmp_path, "a.xlsx", None, "{value}")


@pytest.mark.parametrize(
    ("name", "content", "template", "message"),
    [
        (
            "a.csv",
            CLEAN,
            "{id} {text}",
            r"\{text\}, and the input has no such column; its columns are 'id', 'Review text'",
        ),
        ("a.csv", CLEAN, None, "give `template`"),
        ("a.csv", "Text,TEXT\na,b\n", "{text}", "could mean 'Text' .column 1. and 'TEXT'"),
        ("a.csv", CLEAN, "nothing", "names no column"),
        ("a.csv", "", "{a}", "no rows"),
        ("a.jsonl", '{"a": 1}', "{b}", "its columns are 'a'"),
        ("a.json", json.dumps([{"a": 1}], indent=1), "{a}", "one object on each line"),
        ("a.xlsx", b"\xd0\xcf\x11\xe0", "{a}", "save it as xlsx"),
        ("a.xlsx", b"PK\x03\x04 cut", "{a}", "not a valid xlsx"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, name, content, template, message):
    with pytest.raises(JobError, match=message):
        read(tmp_path, name, content, template)


def test_a_template_can_show_json_and_never_reads_a_value_as_a_field():
    assert PromptTemplate('As {"a": {"b": 1}}: {x} {y}').fill({"x": "{y}", "y": "\\1"}) == 'As {"a": {"b": 1}}: {y} \\1'
    assert PromptTemplate('{{"a": {{x}}}} {x}').fill({"x": "1"}) == '{"a": {x}} 1'


def test_a_sheet_is_chosen_by_its_name_or_its_place(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    for title in ("Hidden", "Q1 sales", "1"):
        sheet = book.create_sheet(title)
        sheet["A1"], sheet["A2"] = "prompt", title
    book["Hidden"].sheet_state = "hidden"
    book.save(tmp_path / "a.xlsx")
    found = [read(tmp_path, "a.xlsx", None, None, sheet=name) for name in ("q1_Sales", "2", "1", "Hidden")]
    assert found == [["Q1 sales"], ["Q1 sales"], ["1"], ["Hidden"]]
    for sheet, message in (None, "choose one with `sheet`"), ("4", "'Q1 sales', '1'"), ("Sheet", "columns are 'Notes'"):
        with pytest.raises(JobError, match=message):
            read(tmp_path, "a.xlsx", None, None, sheet=sheet)
    with pytest.raises(JobError, match="`sheet` is for an xlsx workbook"):
        read(tmp_path, "a.csv", CLEAN, sheet="1")
