"""Jobs over sheets that are uploaded to a server."""

import codecs
import csv
import io
import shutil
import zipfile
from pathlib import Path

import openpyxl
import pytest

from shoal.jobs.server import survey
from tests.support.models import write_folder
from tests.support.serving import serving, wait_until
from tests.support.sheets import ROUTE, ended, record, start, survey_in_process, upload, workbook

CSV = "n;=text\n" + "".join(f"{n};{'' if n == 3 else f'=row {n} é'}\n" for n in range(1, 9))
LABELS = {"template": "Rate {=text}", "choices": ["=yes", "no"], "system": "Be brief"}
LABEL_FLAGS = "--template", "Rate {=text}", "--choices", "=yes,no", "--system", "Be brief"


@pytest.fixture
def served(tiny, home):
    with serving(tiny, parallel=2) as served:
        yield served


def output(served, id, suffix="csv"):
    """Without the byte order mark, which every CSV must have."""
    content = served.http.get(f"{ROUTE}/{id}/output.{suffix}").raise_for_status().content
    assert content.startswith(codecs.BOM_UTF8) == (suffix == "csv")
    return content.removeprefix(codecs.BOM_UTF8)


def output_rows(served, id):
    return list(csv.DictReader(io.StringIO(output(served, id).decode(), newline="")))


def parts(xlsx):
    """All but the time that it was saved."""
    with zipfile.ZipFile(io.BytesIO(xlsx)) as archive:
        return {name: archive.read(name) for name in archive.namelist() if name != "docProps/core.xml"}


def refusal(response, status=400):
    assert response.status_code == status
    return response.json()["error"]["message"]


def test_a_trial_and_then_the_rest_give_the_commands_files(served, batch):
    Path("in.csv").write_text(CSV, "utf-8")
    id = upload(served, CSV).json()["id"]
    start(served, id, LABELS, limit=2).raise_for_status()
    progress = (trial := ended(served, id))["progress"]
    assert (progress["total"], progress["completed"]) == (8, 2) and progress["seconds_left"] > 0, trial
    errors = [row["error"] for row in output_rows(served, id)]
    assert errors == ["", "", *(f"line {line}: it has not been answered yet" for line in range(4, 10))]
    assert "start again" in refusal(start(served, id, LABELS | {"template": "{n}"}))
    assert "start again" in refusal(start(served, id, LABELS | {"encoding": "cp1252"}))
    start(served, id, LABELS)
    progress = ended(served, id)["progress"]
    assert (progress["completed"], progress["failed"], sum(progress["labels"].values())) == (7, 1, 7)
    assert [batch("in.csv", "-o", name, *LABEL_FLAGS) for name in ("out.csv", "out.xlsx")] == [3, 3]
    assert output(served, id) == Path("out.csv").read_bytes()
    assert output(served, id).startswith("n,'=text,output,confidence,error\r\n1,'=row 1 é,".encode())
    xlsx = output(served, id, "xlsx")
    assert parts(xlsx) == parts(Path("out.xlsx").read_bytes())
    rows = list(openpyxl.load_workbook(io.BytesIO(xlsx)).active)
    assert not [cell for row in rows for cell in row if cell.data_type == "f"]

    def lines(**query):
        return [row["line"] for row in served.http.get(f"{ROUTE}/{id}/rows", params=query).json()["rows"]]

    by_doubt = [row[0].row for row in sorted((row for row in rows[1:] if row[3].value), key=lambda row: row[3].value)]
    assert lines(which="doubtful") == by_doubt and lines(which="doubtful", offset=2, limit=3) == by_doubt[2:5]
    assert lines(which="failed") == [4]
    for label in LABELS["choices"]:
        assert lines(label=label) == [row[0].row for row in rows if row[2].value == label]


def test_a_higher_limit_and_a_mended_file_give_what_one_clean_run_gives(served, home, batch, monkeypatch):
    def book(*texts):
        return workbook(Notes=[["text"], ["other"]], Data=[["Title"], ["n", "text"], *enumerate(texts)])

    def replace(content):
        return served.http.put(f"{ROUTE}/{id}/file", params={"name": "mended.xlsx"}, content=content)

    def state():
        files = {path.name: path.read_bytes() for path in home.glob("jobs/**/*.*") if path.suffix in (".xlsx", ".json")}
        return record(served, id), output(served, id), files

    survey_in_process(monkeypatch)
    id = upload(served, book("a", None, "c"), "in.xlsx").json()["id"]
    task = {"template": "{text}", "sheet": "Data", "temperature": 0, "max_tokens": 2}
    start(served, id, task)
    assert ended(served, id)["progress"]["cut_off"] == 2
    before = state()
    for content, message in [
        (book("changed", "b", "c"), "line 3 of the input has changed"),
        (book("a", "b"), "line 5 of the input has changed"),
        (workbook(Data=[["Title"], ["n", "other"], [0, "a"]]), "no such column"),
        (workbook(Other=[["text"], ["a"]]), "choose one of the file's sheets"),
        (b"PK\x03\x04", "mended.xlsx is not a valid xlsx"),
    ]:
        assert message in refusal(replace(content)) and state() == before
    Path("in.xlsx").write_bytes(book("a", "b", "c"))
    replace(Path("in.xlsx").read_bytes()).raise_for_status()
    start(served, id, task | {"max_tokens": 5})
    assert ended(served, id)["progress"]["completed"] == 3
    batch("in.xlsx", "-o", "out.csv", "--template", "{text}", "--sheet", "Data", "--temperature", 0, "--max-tokens", 5)
    assert output(served, id) == Path("out.csv").read_bytes()


def test_the_job_reads_what_the_preview_showed_and_the_reading_can_be_corrected(served, monkeypatch):
    def preview(**reading):
        return served.post(f"{ROUTE}/{id}/preview", **reading)

    def customers(**task):
        start(served, id, {"template": "{Customer}", "max_tokens": 1} | task, restart=True).raise_for_status()
        ended(served, id)
        return [row["cells"][0] for row in served.http.get(f"{ROUTE}/{id}/rows").json()["rows"]]

    survey_in_process(monkeypatch)
    rows = [["Customer", "All"], ["ID", "Customer", "Comment"], [1, "Ann", "Good"], [2, "Bob", "Bad"]]
    id = upload(served, workbook(Data=rows), "in.xlsx").json()["id"]
    (table,) = preview().json()["data"]
    assert (table["columns"], table["lines"]) == (rows[1], "4 lines: 2 rows, 1 of header, 1 above the header")
    assert customers(sheet="Data") == ["Ann", "Bob"] and record(served, id)["task"]["header_row"] == 2
    assert preview(sheet="Data", header_row=1).json()["data"][0]["columns"] == ["Customer", "All", ""]
    assert customers(sheet="Data", header_row=1) == ["ID", "1", "2"]
    assert "the header line is 9, and that line is empty" in refusal(preview(sheet="Data", header_row=9))
    assert "the encoding is for a text file" in refusal(preview(sheet="Data", encoding="gbk"))

    id = upload(served, "Customer:Town\nZoë:Gent\n:Brno\n".encode("mac-roman")).json()["id"]
    assert "give an encoding such as" in refusal(preview(encoding="base64"))
    assert customers(separator=":", encoding="mac-roman") == ["Zoë", ""]
    served.http.put(f"{ROUTE}/{id}/file?name=a.csv", content="Customer:Town\nZoë:Gent\nJo:Brno\n".encode("mac-roman"))
    start(served, id, record(served, id)["task"]).raise_for_status()
    assert ended(served, id)["progress"]["completed"] == 2


def test_a_mended_file_may_be_saved_in_another_encoding(served):
    id = upload(served, "n;text\n1;café\n2;\n".encode("cp1252")).json()["id"]
    start(served, id, {"template": "{text}", "max_tokens": 1})
    assert ended(served, id)["task"]["encoding"] == "cp1252"
    mended = served.http.put(f"{ROUTE}/{id}/file?name=a.csv", content="n,text\n1,café\n2,thé\n").json()
    start(served, id, mended["task"]).raise_for_status()
    assert ended(served, id)["progress"]["completed"] == 2
    assert [row["text"] for row in output_rows(served, id)] == ["café", "thé"]


def test_after_a_restart_it_waits_for_its_model_and_then_goes_on(tiny, home, tmp_path, steps, batch, monkeypatch):
    survey_in_process(monkeypatch)
    with serving(tiny, parallel=2, access={"api_keys": ["ann=key"]}) as served:
        assert upload(served, CSV).status_code == 401
        served.http.headers["x-api-key"] = "key"
        id = upload(served, CSV).json()["id"]
        start(served, id, LABELS, limit=2)
        ended(served, id)
        seen = len(steps.seen)
        steps.hold()
        start(served, id, LABELS)
        wait_until(lambda: len(steps.seen) > seen)
        assert "pause it" in refusal(served.http.get(f"{ROUTE}/{id}/output.csv"))
        served.server.stop()
        wait_until(lambda: id not in served.server._app.state.supervisor._workers)
        steps.resume()
    with serving(write_folder(tmp_path / "other")) as served:
        wait_until(lambda: record(served, id)["waiting"])
        assert record(served, id)["waiting"].startswith("it needs tiny;")
        assert record(served, id)["progress"]["completed"] == 2
    with serving(tiny) as served:
        assert ended(served, id)["status"] == "done"
        assert "ann" in served.http.get("/metrics").text
        Path("in.csv").write_text(CSV, "utf-8")
        batch("in.csv", "-o", "out.csv", *LABEL_FLAGS)
        assert output(served, id) == Path("out.csv").read_bytes()
        served.http.delete(f"{ROUTE}/{id}").raise_for_status()
    assert {path.name for path in home.glob("jobs/**/*")} == {"files", "jobs.sqlite"}


def test_a_task_that_cant_run_is_refused_in_the_pages_words(served, tiny, monkeypatch):
    survey_in_process(monkeypatch)
    sheet = upload(served, CSV, "../..\\in.csv").json()
    assert sheet["name"] == "in.csv"
    for change, message in [
        ({"template": "{other}"}, "the prompt has {other}, and the input has no such column; its columns are 'n'"),
        ({"template": "Rate it"}, "the prompt names no column"),
        ({"template": "{n}{N}" * 5}, "more than 8 times"),
        ({"choices": ["a", "a"]}, "the list of labels has 'a' twice"),
        ({"sheet": "Other"}, "choose one of the file's sheets"),
        ({"image_column": "n"}, "task.image_column is invalid"),
    ]:
        assert message in refusal(start(served, sheet["id"], LABELS | change))
    assert "not on this server" in refusal(start(served, sheet["id"], LABELS | {"model": str(tiny)}), 404)
    assert "no such job" in refusal(served.http.delete(f"{ROUTE}/%2E%2E"), 404)
    assert record(served, sheet["id"]) == sheet


def test_an_upload_that_is_refused_leaves_nothing(served, home, monkeypatch):
    assert refusal(upload(served, b"%PDF-1", "a.csv")) == "a.csv is a PDF; save it as CSV or xlsx"
    assert "not a CSV, TSV or xlsx" in refusal(upload(served, CSV, "a.png"))
    monkeypatch.setattr(survey, "MAX_MEMORY", 100 << 20)
    assert "can't be read within 100 MB of memory" in refusal(upload(served, b"a,b\n" + b"," * 20_000_000))
    monkeypatch.setattr("shoal.api.dashboard.jobs.MAX_SHEET_BYTES", 10)
    assert "split it" in refusal(upload(served, CSV), 413)
    assert [path.name for path in home.glob("jobs/**/*")] == ["files"]


@pytest.mark.parametrize(
    ("text", "columns", "fields", "first_row"),
    [
        ("Report\n\nid;note\n1;a, b, c\n2;d, e\n", ["id", "note"], ["id", "note"], ["1", "a, b, c"]),
        ("Made,today,\n,a,b\n0,x,y\n1,z,w\n", ["", "a", "b"], [None, "a", "b"], ["0", "x", "y"]),
        ("note\nfine\ngood, but slow\nbad\n", ["note"], ["note"], ["fine"]),
        ('a,a,{b},"c\nd"\n1,2,3,4\n', ["a", "a", "{b}", "c\nd"], [None, None, None, "c d"], ["1", "2", "3", "4"]),
        ("a,b\n1,2,3\n4,5\n", ["a", "b", ""], ["a", "b", None], ["1", "2", "3"]),
    ],
)
def test_the_header_is_found_with_no_template(tmp_path, text, columns, fields, first_row):
    (tmp_path / "in.csv").write_text(text)
    (table,) = survey._previews(tmp_path / "in.csv", {})
    assert (table.columns, table.fields, table.first_rows[0]) == (columns, fields, first_row)


def test_a_running_job_of_version_1_is_finished(tiny, home):
    shutil.copytree(Path(__file__).parents[1] / "expected/stored/sheets", home / "sheets")
    with serving(tiny) as served:
        (sheet,) = served.http.get(ROUTE).json()["data"]
        assert ended(served, sheet["id"])["progress"]["completed"] == 2
        assert served.http.get(f"{ROUTE}/{sheet['id']}/tables").json()["data"][0]["columns"] == ["n", "text"]
