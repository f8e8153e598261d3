"""What any release stored must always open."""

import itertools
import json
import math
import re
import shutil
import sqlite3
from contextlib import closing

import pytest

import shoal
from shoal.jobs.server.migration import migrate_jobs
from shoal.jobs.server.table import JobTable
from shoal.service.callers import Caller
from tests.expected.make_released_job import FLAGS
from tests.support import sheets
from tests.support.batches import ended
from tests.support.serving import serving, wait_until
from tests.support.stored import STORED, restore, restore_home


def test_a_half_done_job_of_version_1_is_finished(batch, tmp_path):
    restore("job-1.sql", tmp_path / "out.csv.job")
    (tmp_path / "in.csv").write_bytes(b"n,prompt\n1,a\n2,b\n")
    assert batch("in.csv", "-o", "out.csv", "--json-schema", '{"const": 7}') == 0
    assert (tmp_path / "out.csv").read_text() == "n,prompt,output,error\n1,a,kept,\n2,b,7,\n"


def test_a_job_that_the_release_was_killed_in_is_finished_and_mended(batch, tiny, tmp_path):
    shutil.copytree(STORED / "released-job", tmp_path, dirs_exist_ok=True)
    restore("released-job/job.sql", tmp_path / "out.jsonl.job")
    source, output = tmp_path / "in.csv", tmp_path / "out.jsonl"

    def answers():
        return {row["n"]: row["output"] for row in map(json.loads, output.read_text("utf-8").splitlines())}

    kept = {n: text for n, text in answers().items() if text is not None}
    assert 0 < len(kept) < 7 and batch(source, "-o", output, *FLAGS) == 3
    source.write_bytes(source.read_bytes().replace(b"2;\n", b"2;row 2\n"))
    assert batch(source, "-o", output, *FLAGS, "--retry-failed") == 0
    seed = int(re.search(r"'seed','(\d+)'", (tmp_path / "job.sql").read_text())[1])
    with shoal.Engine(tiny) as engine:

        def answer(n):
            chat = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": f"Rate row {n}"}]
            return engine.chat(chat, shoal.Sampling(seed=seed + n + 1, max_tokens=6)).text

        assert answers() == {str(n): answer(n) for n in range(2, 9)} | kept


def test_a_half_done_batch_of_version_1_is_finished(tiny, home):
    restore("shelf-1.sql", home / "batches/shelf.sqlite")
    restore("batch-1.sql", home / "batches/jobs/batch_1")
    (home / "batches/files").mkdir()
    (home / "batches/files/file-1").write_text("rows")
    with serving(tiny) as served:
        client = served.openai
        wait_until(lambda: client.batches.retrieve("batch_1").status == "completed", pause=0.05)
        lines = client.files.content(client.batches.retrieve("batch_1").output_file_id).text.splitlines()
        assert client.files.content("file-1").text == "rows"
        [listed] = served.http.get("/dashboard/batches").json()["data"]
        assert (listed["id"], int(listed["created_at"]), listed["files"]) == ("batch_1", 1798203592, ["output"])
    assert [json.loads(line)["response"]["body"]["choices"][0]["message"]["content"] for line in lines] == ["kept", "7"]


def answers_in(dump):
    """The ids of the responses in a dumped store. Each is random, so a row that ran again would have another."""
    return set(re.findall(r"chatcmpl-[0-9a-f]+", dump.read_text()))


def test_a_python_job_of_2ccb9b2_goes_on_under_the_same_sampling_and_no_other(tiny, home):
    output = restore_home(home) / "python.jsonl"
    (kept,) = map(json.loads, output.read_bytes().splitlines())
    fields = {"max_tokens": 4, "seed": -1, "repetition_penalty": 2, "repetition_window": 3, "stop": "zz"}
    with shoal.Engine(tiny, kv_type="q8_0") as engine:
        with pytest.raises(shoal.ShoalError, match="`logit_bias` changed") as refusal:
            engine.batch(["a", "b", "c"], output, sampling=shoal.Sampling(logit_bias={97: -5, 98: 2}, **fields))
        assert (refusal.value.code, refusal.value.setting) == ("job_changed", "logit_bias")
        sampling = shoal.Sampling(logit_bias={97: -math.inf, 98: 2}, **fields)
        rows = engine.batch(["a", "b", "c"], output, sampling=sampling, progress=False)
        assert rows[0] == kept
        assert [row["output"] for row in rows] == [
            engine.chat([{"role": "user", "content": each}], sampling).text for each in "abc"
        ]


@pytest.mark.parametrize("failing_move", [None, 1, 3, 5, 8])
def test_a_home_of_2ccb9b2_opens_whole_even_if_moving_it_is_interrupted(tiny, home, monkeypatch, failing_move):
    restore_home(home)
    if failing_move:
        moves, move = itertools.count(1), shutil.move

        def move_until_killed(*paths):
            if next(moves) == failing_move:
                raise KeyboardInterrupt
            move(*paths)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(shutil, "move", move_until_killed)
            migrate_jobs(JobTable(Caller()))

    with serving(tiny) as served:
        draft, sheet = served.http.get(sheets.ROUTE).json()["data"]
        assert (draft["name"], draft["status"], draft["task"], sheet["name"]) == ("draft.csv", "draft", None, "ann.csv")
        sheet = sheets.ended(served, sheet["id"])
        assert (sheet["status"], sheet["progress"]["completed"], sheet["progress"]["failed"]) == ("done", 3, 1)
        assert (sheet["task"]["system"], sheet["task"]["max_tokens"]) == ("Be brief", 3)
        assert served.http.get(f"{sheets.ROUTE}/{sheet['id']}/output.csv").text.startswith("\ufeffn,text,output,error")
        (kept,) = answers_in(STORED / f"released-home/sheets/1/{sheet['id']}/output.csv.job.sql")
        assert kept.encode() in (home / "jobs" / sheet["id"] / "rows.job").read_bytes()

        for each, columns in (sheet, ["n", "text"]), (draft, ["text"]):
            (preview,) = served.http.get(f"{sheets.ROUTE}/{each['id']}/tables").json()["data"]
            assert (preview["columns"], preview["reading"]["header_row"]) == (columns, 1)
        # As the page does it: with a mended file, and the job's own task, which has no reading.
        mended = "n,text\n1,early\n2,late\n3,now\n4,late too\n"
        served.http.put(f"{sheets.ROUTE}/{sheet['id']}/file?name=ann.csv", content=mended).raise_for_status()
        sheets.start(served, sheet["id"], sheet["task"]).raise_for_status()
        assert sheets.ended(served, sheet["id"])["progress"]["completed"] == 4
        assert kept.encode() in (home / "jobs" / sheet["id"] / "rows.job").read_bytes()

        half, old = served.http.get("/dashboard/batches").json()["data"]
        assert (old["status"], old["files"], old["metadata"]) == (
            "completed",
            ["output", "error"],
            {"name": "ended.jsonl"},
        )
        assert [(cause["line"], cause["count"]) for cause in old["causes"]] == [(2, 1)] and old["completed_at"]
        half = ended(served, half["id"])
        assert half["request_counts"] == {"total": 2, "completed": 2, "failed": 0}
        (kept,) = answers_in(STORED / f"released-home/batches/jobs/{half['id']}.sql")
        assert kept in served.openai.files.content(half["output_file_id"]).text
        files = served.openai.files.list(order="asc", purpose="batch").data
        assert [file.filename for file in files] == ["unused.jsonl", "ended.jsonl", "half.jsonl"]
        assert served.openai.files.content(files[0].id).text == "{}"
        metrics = served.http.get("/metrics").text
    assert 'shoal_key_requests_total{key="ann",model="tiny"} 3' in metrics and 'key="bob",model="tiny"} 1' in metrics
    assert not (home / "batches").exists() and not (home / "sheets").exists()


def test_a_job_that_an_older_server_is_running_is_left_until_the_next_start(home, caplog):
    (store,) = restore_home(home).glob("batches/jobs/batch_*")
    with closing(sqlite3.connect(store)) as running:
        running.execute("BEGIN EXCLUSIVE")
        migrate_jobs(table := JobTable(Caller()))
    assert store.exists() and len(table.newest("batch", 9)) == 1 and f"{store.name} can't be moved" in caplog.text
    migrate_jobs(table)
    assert len(table.newest("batch", 9)) == 2 and not (home / "batches").exists()
