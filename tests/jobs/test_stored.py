"""Stored files of version 1 must always open. The samples must never be regenerated."""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import shoal
from tests.expected.make_released_job import FLAGS
from tests.support.serving import serving, wait_until

STORED = Path(__file__).parents[1] / "expected/stored"


def restore(name, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as sql:
        sql.executescript((STORED / name).read_text())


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


def test_a_half_done_batch_of_version_1_is_finished(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_HOME", str(tmp_path))
    restore("shelf-1.sql", tmp_path / "batches/shelf.sqlite")
    restore("batch-1.sql", tmp_path / "batches/jobs/batch_1")
    (tmp_path / "batches/files").mkdir()
    (tmp_path / "batches/files/file-1").write_text("rows")
    with serving(tiny) as served:
        client = served.openai
        wait_until(lambda: client.batches.retrieve("batch_1").status == "completed", pause=0.05)
        lines = client.files.content(client.batches.retrieve("batch_1").output_file_id).text.splitlines()
        assert client.files.content("file-1").text == "rows"
        [listed] = served.http.get("/dashboard/batches").json()["data"]
        assert (listed["id"], int(listed["created_at"]), listed["files"]) == ("batch_1", 1798203592, ["output"])
    assert [json.loads(line)["response"]["body"]["choices"][0]["message"]["content"] for line in lines] == ["kept", "7"]
