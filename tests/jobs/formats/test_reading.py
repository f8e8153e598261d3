"""Where a table's header is, its separator and its encoding."""

# ruff: noqa: RUF001

import datetime
import zipfile

import openpyxl
import pytest

from shoal._errors import ShoalError
from shoal.jobs.formats.inputs import find_table, read_input
from shoal.jobs.formats.rows import JobError
from shoal.options import JobOptions
from tests.support.sheets import workbook


@pytest.fixture
def save(tmp_path):
    def save(content, name="in.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


def prompts(path, template="{comment}", **options):
    """Each row's prompt, or its line if it has an error."""
    rows = read_input(path, JobOptions(template=template, **options)).rows
    return [row.line if row.error else row.body["messages"][0]["content"] for row in rows]


def previewed(path):
    table = find_table(path, JobOptions(), None)
    return table.reading.header_row, table.columns


STRAY = 'id,comment\n1,"Great\n2,Fine\n3,Poor\n4,It is 5"\n5,Last\n'


def test_stray_quotes_in_a_tsv_are_text(save):
    assert prompts(save(STRAY.replace(",", "\t"), "in.tsv")) == ['"Great', "Fine", "Poor", 'It is 5"', "Last"]


@pytest.mark.parametrize("separator", ",;|")
def test_rows_that_stray_quotes_would_join_fail_by_their_lines(save, separator):
    path = save(STRAY.replace(",", separator))
    assert prompts(path) == [2, 3, 4, 5, "Last"]
    assert next(read_input(path, JobOptions(template="{comment}")).rows).error.startswith("lines 2 to 5 look like rows")


def test_a_stray_quote_in_a_title_does_not_swallow_the_header(save):
    assert prompts(save('"Kettles\nid,comment\n1,Fine\n2,It is 5"\n')) == ["Fine", 'It is 5"']


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize(
    "value", ["Hi,\nthanks, Bob", "one\ntwo\nthree", "if a:\n\tb(1,2)\n\tc", "{\n a: 1,\n b: 2;\n}"]
)
def test_a_quoted_value_keeps_its_line_breaks(save, separator, value):
    for lines in (f'id§comment\n1§"{value}"\n2§b\n', f'comment§a§b\n"{value}"§1§2\nb§3§4\n'):
        assert prompts(save(lines.replace("§", separator))) == [value, "b"]


@pytest.mark.parametrize(
    "rows", [["Good kettle", "no, comment", "Broke, sadly"], ["no, comment", "Broke, sadly"], ["1,000 uses", "2,5 l"]]
)
def test_one_column_keeps_its_commas(save, rows):
    path = save("\n".join(["comment", *rows]))
    assert prompts(path) == rows and previewed(path) == (1, ["comment"])


DAY = datetime.date(2026, 2, 1)
TABLE = [["ID", "Customer", "Comment"], [1, "Ann", "Good kettle"], [2, "Bob", "Broke in a day"]]
WORDS = [row[1:] for row in TABLE]


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize(
    ("above", "table"),
    [
        ([["Customer", "All"]], TABLE),
        ([["Comment"]], TABLE),
        ([["Feedback", None, DAY]], TABLE),
        ([["Feedback", DAY]], WORDS),
        ([["Feedback"], ["Exported by:", "Jo"], []], WORDS),
        ([["Customer feedback"]], [row[2:] for row in TABLE]),
        ([["Feedback"], []], [row[2:] for row in TABLE]),
        ([["sep=;"]], [row[2:] for row in TABLE]),
        ([["```csv"]], [row[2:] for row in TABLE]),
        ([], [["ID", "Customer", "Comment", None], *([*row, "seen"] for row in TABLE[1:])]),
        ([], [["Customer", "Comment", None], *([*row, "seen"] for row in WORDS[1:])]),
        ([["Who", None, "What"]], TABLE),
        ([["Who", "Who", "What"]], TABLE),
        ([], [["Comment", 2025, 2026], ["Good kettle", "yes", "no"], ["Broke in a day", "no", "yes"]]),
    ],
)
def test_the_preview_and_a_template_find_the_same_header(save, suffix, above, table):
    rows = [[*row, *[None] * (len(table[0]) - len(row))] for row in above] + table
    text = "".join(",".join(str(cell or "") for cell in row) + "\n" for row in rows)
    path = save(workbook(Data=rows) if suffix == "xlsx" else text, f"in.{suffix}")
    assert previewed(path) == (len(above) + 1, [str(name) for name in table[0] if name])
    assert prompts(path) == ["Good kettle", "Broke in a day"]
    if "Customer" in table[0]:
        assert prompts(path, "{Customer}") == ["Ann", "Bob"]


@pytest.mark.parametrize(
    ("text", "message", "options", "expected"),
    [
        ("Comment,All\nComment,Who\nGood,Ann\n", r"line 1 \('Comment, All'\) or line 2", {"header_row": 2}, ["Good"]),
        ("Comment,All\nID,Who,Text\n1,Ann,Good\n", "line 1 .* or line 2", {"header_row": 1}, [2, 3]),
        ("id,kind\n1,vote\n2,comment\n3,vote\n", "line 1 .* or line 3", {"header_row": 3}, ["vote"]),
        (
            "comment\nGood\nno,comment\nBad,sadly\n",
            "line 1 .* or line 3",
            {"header_row": 1},
            ["Good", "no,comment", "Bad,sadly"],
        ),
        ("comment,a;comment\n1,2;3\n", "at ';' or at ','", {"separator": "comma"}, ["1"]),
    ],
)
def test_of_two_plausible_readings_neither_is_picked(save, text, message, options, expected):
    with pytest.raises(JobError, match=message):
        prompts(save(text))
    assert prompts(save(text), **options) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("who,comment\nAnn,Good\nBob,a, b, c\nCy,Bad\nDi,Loud\n", ["Good", 3, "Bad", "Loud"]),
        (",comment\nAnn,Good\nBob,Bad\n", ["Good", "Bad"]),
        ("id,,comment\nA1,x,Good\nA2,y,Bad\n", ["Good", "Bad"]),
    ],
)
def test_a_row_that_is_fuller_than_the_header_is_still_a_row(save, text, expected):
    assert previewed(save(text))[0] == 1 and prompts(save(text)) == expected


def test_a_header_may_be_far_down_or_absent(save):
    assert prompts(save("a note\n" * 80 + "id;comment\n1;Good\n"), header_row=81) == ["Good"]
    assert prompts(save("1;Good\n2;Bad, sadly\n"), "{column 2}", header_row=0) == ["Good", "Bad, sadly"]
    assert prompts(save("Good\nBad, sadly\n"), "{column 1}", header_row=0) == ["Good", "Bad, sadly"]
    assert prompts(save("id comment\n1 Good\n", "in.txt"), separator=" ") == ["Good"]


def test_a_merged_cell_is_in_each_of_its_rows(tmp_path):
    book = openpyxl.Workbook()
    for row in (
        ["Feedback"],
        ["Who", "What"],
        [None, "Comment", "Stars"],
        ["Ann", "Good"],
        [None, "Loud"],
        ["Bob", "Bad"],
        [],
    ):
        book.active.append(row)
    for cells in ("A1:C1", "A2:A3", "B2:C2", "A4:A5", "A6:A7", "B6:B7"):
        book.active.merge_cells(cells)
    book.save(tmp_path / "in.xlsx")
    assert prompts(tmp_path / "in.xlsx", "{who}: {comment}") == ["Ann: Good", "Ann: Loud", "Bob: Bad"]


def test_a_strict_workbook_is_refused_as_that(save, tmp_path):
    with zipfile.ZipFile(save(workbook(Data=TABLE), "a.xlsx")) as old, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as new:
        for name in old.namelist():
            part = old.read(name)
            for schema in (b"spreadsheetml/%smain", b"officeDocument/%srelationships"):
                part = part.replace(
                    b"schemas.openxmlformats.org/" + schema % b"2006/", b"purl.oclc.org/ooxml/" + schema % b""
                )
            new.writestr(name, part)
    with pytest.raises(JobError, match="is a Strict Open XML workbook; save it as"):
        prompts(tmp_path / "b.xlsx")


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("gbk", "这个水壶很好用"),
        ("big5", "這個水壺很好用"),
        ("shift_jis", "一日で壊れた"),
        ("euc_kr", "배송이 너무 늦었어요"),
        ("cp1251", "Хороший чайник"),
        ("cp1250", "Świetny czajnik dziękuję"),
        ("cp1253", "Πολύ καλό"),
        ("cp1254", "Çok güzel bir ışık"),
        *(
            ("cp1252", text)
            for text in (
                "naïve",
                "è",
                "Prêt à porter à Paris à midi",
                "città così",
                "£5",
                "Résumé",
                "Zoë Brontë",
                "25°C ±2 ½",
                "It’s “fine”",
            )
        ),
    ],
)
@pytest.mark.parametrize("plain_rows", [0, 30_000])
def test_a_code_page_is_read_and_shown_with_a_sample(save, encoding, text, plain_rows):
    path = save(("id,comment\n" + "1,Good kettle\n" * plain_rows + f"2,{text}\n").encode(encoding))
    table = find_table(path, JobOptions(), None)
    assert table.reading.sample == f"2,{text}" and path.read_bytes().decode(table.reading.encoding).endswith(
        f"{text}\n"
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_bad_byte_in_utf8_fails_only_its_row(save, encoding):
    assert prompts(save("id,comment\n1,très bien\n".encode(encoding) + b"2,caf\xe9\n")) == ["très bien", 3]


def test_text_that_no_code_page_is_sure_of_fails_until_its_encoding_is_given(save):
    path = save("id,comment\n1,좋은 주전자입니다\n".encode("cp949"))
    assert prompts(path) == [2] and prompts(path, encoding="EUC-KR") == ["좋은 주전자입니다"]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", "comment\na", {"encoding": "base64"}, "give an encoding such as"),
        ("a.csv", "comment\na", {"encoding": "idna"}, "give an encoding such as"),
        ("a.csv", "\ufeffcomment\na", {"encoding": "gbk"}, "byte order mark says utf-8"),
        ("a.csv", "comment\na", {"separator": "tabs"}, "give comma, semicolon, tab"),
        ("a.csv", "comment\n\na", {"header_row": 2}, "that line is empty"),
        ("a.csv", "comment\na", {"header_row": 2}, "its columns are 'a'"),
        ("a.jsonl", '{"comment": 1}', {"header_row": 1}, "`header_row` is for a CSV"),
        ("a.xlsx", workbook(Data=TABLE), {"separator": ","}, "`separator` is for a CSV"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_reading_that_cannot_apply_is_refused(save, name, content, options, message):
    with pytest.raises(ShoalError, match=message):
        prompts(save(content, name), **options)
