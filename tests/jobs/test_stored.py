"""Stored files of version 1 must always open. The samples must never be regenerated."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

from typer.testing import CliRunner

from shoal.cli import app
from tests.support.serving import serving, wait_until

STORED = Path(__file__).parents[1] / "expected/stored"


def restore(name, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as sql:
        sql.executescript((STORED / name).read_text())


def test_a_half_done_job_of_version_1_is_finished(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("shoal.cli.batch.tune_interpreter", lambda: None)
    restore("job-1.sql", tmp_path / "out.csv.job")
    (tmp_path / "in.csv").write_bytes(b"n,prompt\n1,a\n2,b\n")
    arguments = "batch", tiny, tmp_path / "in.csv", "-o", tmp_path / "out.csv", "--json-schema", '{"const": 7}'
    assert CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).exit_code == 0
    assert (tmp_path / "out.csv").read_text() == "n,prompt,output,error\n1,a,kept,\n2,b,7,\n"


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
    assert [json.loads(line)["response"]["body"]["choices"][0]["message"]["content"] for line in lines] == ["kept", "7"]
