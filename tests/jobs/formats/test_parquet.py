import csv
import datetime
import io
import json
import uuid
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shoal.jobs.formats.inputs import read_input, source_digest
from shoal.jobs.formats.outputs import OutputLayout, check_output_name
from shoal.jobs.formats.records import MemoryRows
from shoal.jobs.formats.rows import JobError
from shoal.jobs.store import RowResult
from shoal.options import JobOptions

NOON = 1_769_947_200  # 2026-02-01 12:00 UTC
# A column's type, a value, and that value in a prompt
TYPED = {
    "small": (pa.int8(), -7, "-7"),
    "huge": (pa.uint64(), 2**64 - 1, "18446744073709551615"),
    "single": (pa.float32(), 0.1, "0.1"),
    "half": (pa.float16(), np.float16(0.5), "0.5"),
    "infinite": (pa.float64(), float("-inf"), "-inf"),
    "flag": (pa.bool_(), True, "true"),
    "price": (pa.decimal128(9, 2), Decimal("1.50"), "1.50"),
    "dust": (pa.decimal256(50, 10), Decimal("1E-10"), "0.0000000001"),
    "day": (pa.date32(), datetime.date(2026, 2, 1), "2026-02-01"),
    "far": (pa.date32(), 3_000_000, "10183-09-21"),
    "midnight": (pa.timestamp("ms"), datetime.datetime(2026, 2, 1), "2026-02-01"),
    "nanos": (pa.timestamp("ns"), NOON * 10**9 + 1, "2026-02-01 12:00:00.000000001"),
    "zoned": (pa.timestamp("us", "+01:00"), NOON * 10**6, "2026-02-01 13:00:00+0100"),
    "time": (pa.time64("us"), datetime.time(9, 30), "09:30:00"),
    "wait": (pa.duration("s"), 90, "90 s"),
    "bytes": (pa.binary(), "café".encode(), "café"),
    "long": (pa.large_string(), "007", "007"),
    "uuid": (pa.uuid(), uuid.UUID(int=1).bytes, "00000000-0000-0000-0000-000000000001"),
    "kind": (pa.dictionary(pa.int32(), pa.string()), "tent", "tent"),
    "tags": (pa.list_(pa.float32()), [0.1, None], "[0.1, null]"),
    "counts": (pa.map_(pa.int32(), pa.string()), [(1, "a")], '{"1": "a"}'),
    "nested": (
        pa.struct({"on": pa.list_(pa.date32()), "raw": pa.binary()}),
        {"on": [datetime.date(2026, 2, 1)], "raw": b"\xff"},
        '{"on": ["2026-02-01"], "raw": "/w=="}',
    ),
    "nothing": (pa.null(), None, ""),
}


@pytest.fixture
def typed(tmp_path):
    columns = {name: pa.array([None, value, None, value], kind) for name, (kind, value, _) in TYPED.items()}
    table = pa.table({"prompt": ["a", "b", None, "d"], **columns}, metadata={"owner": "sales"})
    pq.write_table(table, tmp_path / "in.parquet", row_group_size=3)
    return tmp_path / "in.parquet"


def prompts(source, template=None):
    rows = read_input(source, JobOptions(template=template)).rows
    return [(row.line, row.error) if row.error else row.body["messages"][0]["content"] for row in rows]


def echoed(source, suffix, *, lines=None, schema=None, before_writing=lambda: None):
    """The output of a job whose model repeats each prompt."""
    input, results = read_input(source, JobOptions()), []
    for row in input.rows:
        if row.error:
            results.append(RowResult.rejected(row, row.error))
        elif lines is None or row.line in lines:
            results.append(RowResult(row.line, row.source, 200, {"choices": [{"message": row.body["messages"][0]}]}))
    metadata = {"kind": input.kind, "columns": input.columns, "given": {"input": source_digest(source)}}
    layout, file = OutputLayout(metadata, schema), io.BytesIO()
    before_writing()
    if suffix == ".jsonl":
        return [json.loads(layout.line(result), parse_constant=pytest.fail) for result in results]
    layout.write_table(file, suffix, lambda: results, source)
    return pq.read_table(file) if suffix == ".parquet" else file


def test_each_type_reaches_the_prompt_as_people_write_it(typed):
    rows = prompts(typed, "|".join(f"{{{name}}}" for name in ("prompt", *TYPED)))
    assert rows[1].split("|") == ["b", *(text for _, _, text in TYPED.values())]
    assert rows[0] == "a" + "|" * len(TYPED) and rows[2][0] == 3 and rows[3] == "d" + rows[1][1:]


def test_parquet_comes_back_with_every_type_and_value(typed):
    original, table = pq.read_table(typed), echoed(typed, ".parquet")
    assert table.drop_columns(["output", "error"]).equals(original) and table.schema.metadata[b"owner"] == b"sales"
    assert table["output"].to_pylist() == ["a", "b", None, "d"]
    assert table["error"].to_pylist() == [None, None, "line 3: it has nothing in prompt", None]


def test_each_answer_stays_with_its_row_when_only_some_have_one(tmp_path):
    pq.write_table(pa.table({"prompt": [str(n) for n in range(1, 1001)]}), tmp_path / "in", row_group_size=300)
    for lines in ([], [1, 2, 255, 256, 257, 300, 301, 900, 1000], range(1, 1001)):
        table = echoed(tmp_path / "in", ".parquet", lines=lines)
        assert table["prompt"].to_pylist() == table["output"].to_pylist() == [str(n) for n in lines]


def test_the_answers_are_written_even_if_the_input_has_gone(typed, caplog):
    row = echoed(typed, ".parquet", before_writing=typed.unlink).to_pylist()[1]
    assert [row[name] for name in ("output", "small", "price", "day")] == ["b", -7, "1.50", "2026-02-01"]
    assert "has changed since the job read it" in caplog.text


def test_parquets_values_are_readable_in_the_other_outputs(typed):
    names = "small", "huge", "price", "day", "bytes", "tags", "infinite"
    line = echoed(typed, ".jsonl")[1]
    assert [line[name] for name in names] == [-7, 2**64 - 1, "1.50", "2026-02-01", "Y2Fmw6k=", [0.1, None], "-inf"]
    row = list(csv.DictReader(echoed(typed, ".csv").getvalue().decode().splitlines()))[1]
    assert [row[name] for name in names[:4]] == ["-7", str(2**64 - 1), "1.50", "2026-02-01"]
    header, _, values, *_ = openpyxl.load_workbook(echoed(typed, ".xlsx")).active.values
    assert [values[header.index(name)] for name in names[:2]] == [-7, str(2**64 - 1)]


def test_a_value_that_is_not_text_fails_its_row_alone(tmp_path):
    raw = pa.array([b"ok", b"\xff\xd8"])
    pq.write_table(pa.table({"raw": raw, "text": raw.view(pa.string())}), tmp_path / "in.parquet")
    for field, cause in ("{raw}", "`image_column`"), ("{text}", "not text"):
        good, (line, error) = prompts(tmp_path / "in.parquet", field)
        assert (good, line) == ("ok", 2) and cause in error


def test_a_column_of_json_gets_a_type_only_if_that_changes_no_value(tmp_path):
    cases = {
        "ints": ([1, 2], [1, 2]),
        "floats": ([1, 2.5], [1.0, 2.5]),
        "long": ([2**60 + 1, 0.5], ["1152921504606846977", "0.5"]),
        "longer": ([2**70, None], [str(2**70), None]),
        "flags": ([True, 1], ["true", "1"]),
        "lists": ([["a"], "bc"], ['["a"]', "bc"]),
        "objects": ([{"a": 1}, {"b": []}], [{"a": 1, "b": None}, {"a": None, "b": []}]),
        "empty": ([{}, None], ["{}", None]),
        "broken": (["\ud800", "a"], ["\ufffd", "a"]),
    }
    records = [{"prompt": '{"n": 1}'} | {name: given[n] for name, (given, _) in cases.items()} for n in (0, 1)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    schema = {"properties": {"n": {"type": "number"}, "absent": {"type": "boolean"}}}
    table = echoed(tmp_path / "in.jsonl", ".parquet", schema=schema)
    assert table.select(list(cases)).to_pydict() == {name: stored for name, (_, stored) in cases.items()}
    types = [str(table[name].type) for name in ("ints", "n", "absent", "error")]
    assert types == ["int64", "double", "bool", "string"]


def test_a_csv_stays_text_and_a_workbook_keeps_its_numbers_and_dates(tmp_path):
    (tmp_path / "in.csv").write_text("prompt,a,a,a_3\nx,007,1.50,\n")
    assert list(echoed(tmp_path / "in.csv", ".parquet").to_pylist()[0].values()) == [
        *["x", "007", "1.50"],
        None,
        "x",
        None,
    ]
    book = openpyxl.Workbook()
    row = ["x", 3, 2.5, datetime.datetime(2026, 2, 1, 9, 30), datetime.time(9, 30), datetime.timedelta(hours=30)]
    book.active.append(["prompt", *"abcde"])
    book.active.append(row)
    book.save(tmp_path / "in.xlsx")
    assert list(echoed(tmp_path / "in.xlsx", ".parquet").to_pylist()[0].values()) == [*row, "x", None]


def test_what_cannot_be_read_or_written_is_named(typed, tmp_path, monkeypatch):
    with pytest.raises(JobError, match="no such column; its columns are 'prompt', 'small'"):
        read_input(typed, JobOptions(template="{review}"))
    (tmp_path / "cut").write_bytes(typed.read_bytes()[:-100])
    with pytest.raises(JobError, match="can't be read as Parquet"):
        prompts(tmp_path / "cut")
    pq.write_table(pa.table([["a"], ["b"]], ["prompt", "prompt"]), tmp_path / "twice")
    with pytest.raises(JobError, match="two columns named 'prompt'"):
        prompts(tmp_path / "twice")
    pq.write_table(pa.table({"prompt": pa.array([0], pa.timestamp("ms", "Mars/Olympus"))}), tmp_path / "zone")
    with pytest.raises(JobError, match="the column 'prompt' can't be read"):
        prompts(tmp_path / "zone")
    monkeypatch.setattr("shoal.jobs.formats.inputs.find_spec", lambda _: None)
    for use in (prompts, check_output_name):
        with pytest.raises(JobError, match="pip install 'pyarrow>="):
            use(typed)


def test_text_that_is_named_parquet_is_still_text(tmp_path):
    (tmp_path / "in.parquet").write_text("one\ntwo\n")
    assert prompts(tmp_path / "in.parquet") == ["one", "two"]


def test_every_row_from_python_has_its_position():
    rows = ["a", "", None, {"Text": np.float32(0.1)}, {"other": 1}, "\ud800", 5]
    found = prompts(MemoryRows(iter(rows)), "<{text}>")
    assert [row if isinstance(row, str) else row[0] for row in found] == ["<a>", 2, 3, "<0.1>", 5, 6, "<5>"]
    assert prompts(MemoryRows([[{"role": "user", "content": "hi"}], "there"])) == ["hi", "there"]
    assert source_digest(MemoryRows(rows)) == source_digest(MemoryRows(rows)) != source_digest(MemoryRows(rows[::-1]))
    for wrong in ("reviews.csv", {"prompt": ["a"]}, 5):
        with pytest.raises(JobError, match="give a list"):
            MemoryRows(wrong)


def test_a_data_frame_has_no_nan_in_its_prompts_and_comes_back_with_its_types():
    frame = pd.DataFrame(
        {
            "prompt": ["a", "b"],
            "text": ["x", None],
            "count": pd.array([2**60 + 1, None], "Int64"),
            "score": np.array([0.1, np.nan], np.float32),
            "day": pd.to_datetime(["2026-02-01", None]),
            "kind": pd.Categorical(["tent", None]),
        },
        index=[9, 4],
    )
    for rows in (frame, pa.table(frame)):
        found = prompts(MemoryRows(rows), "{prompt}|{text}|{count}|{score}|{day}|{kind}")
        assert found == [f"a|x|{2**60 + 1}|0.1|2026-02-01|tent", "b|||||"]
    pd.testing.assert_frame_equal(echoed(MemoryRows(frame), ".parquet").to_pandas()[frame.columns], frame)
    for rows in (pd.DataFrame({"prompt": ["a", 1]}), ["a", 1]):
        assert echoed(MemoryRows(rows), ".parquet")["prompt"].to_pylist() == ["a", "1"]
    assert prompts(MemoryRows(frame["prompt"])) == ["a", "b"]
