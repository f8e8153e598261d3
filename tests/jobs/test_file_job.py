import codecs
import csv
import json
import os
import random
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import openpyxl
import pytest

import shoal
from shoal._errors import ShoalError
from shoal.jobs.store import JobStore
from shoal.service import registry
from tests.support.models import write_folder
from tests.support.platforms import KILLED
from tests.support.serving import wait_until

SHORT = ("--max-tokens", 8)


def lines(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def request(id, **body):
    body = {"model": "gpt-4o", "messages": [{"role": "user", "content": f"row {id}"}]} | body
    return json.dumps({"custom_id": id, "method": "POST", "url": "/v1/chat/completions", "body": body})


def test_a_table_comes_back_with_its_columns_and_the_schemas(batch, tiny, tmp_path):
    (tmp_path / "in.csv").write_bytes("Export\nid;Review;output\n1;café;=1+1\n2;;-5\n3;@x;\n".encode("cp1252"))
    fields = {"label": {"enum": ["=a", "=b"]}, "stars": {"type": "integer", "minimum": 1, "maximum": 5}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    flags = "--template", "Rate {review}", "--system", "Be brief", "--json-schema", json.dumps(schema), "--seed", 5
    assert batch("in.csv", "-o", "out.csv", *flags) == batch("in.csv", "-o", "out.xlsx", *flags) == 3
    with shoal.Engine(tiny) as engine:
        chat = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Rate café"}]
        text = engine.chat(chat, shoal.Sampling(seed=5, json_schema=schema)).text
    label, stars = json.loads(text).values()
    header, *rows = csv.reader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    assert header == ["id", "Review", "output", "output_2", "label", "stars", "error"]
    assert rows[0] == ["1", "café", "'=1+1", text, f"'{label}", str(stars), ""]
    assert rows[1:] == [["2", "", "-5", "", "", "", "line 4: it has nothing in review"], ["3", "'@x", *rows[2][2:]]]
    cells = list(openpyxl.load_workbook(tmp_path / "out.xlsx").active.rows)[1]
    assert [(cell.value, cell.data_type) for cell in cells[2:6]] == [
        ("=1+1", "s"),
        (text, "s"),
        (label, "s"),
        (stars, "n"),
    ]


def test_bad_requests_name_their_lines_and_the_rest_go_on(batch, tmp_path):
    completion = {"custom_id": "e", "url": "/v1/completions", "body": {"prompt": "a", "stream": True}}
    response = {"custom_id": "f", "url": "/v1/responses", "body": {"input": "a"}}
    rows = [
        request("a"),
        "{oops",
        request("c", temperature=-1),
        request("d", messages=[{"role": "user", "content": "x" * 2000}]),
    ]
    (tmp_path / "in.jsonl").write_text("\n".join([*rows, json.dumps(completion), json.dumps(response)]))
    assert batch("in.jsonl", "-o", "out.jsonl", *SHORT) == 3
    results = lines(tmp_path / "out.jsonl")
    assert [each["custom_id"] for each in results] == ["a", None, "c", "d", "e", "f"]
    assert [each["error"] and each["error"]["line"] for each in results] == [None, 2, 3, 4, None, None]
    assert [each["response"] and each["response"]["status_code"] for each in results] == [200, None, 400, 400, 200, 200]
    assert (
        results[0]["response"]["body"]["model"] == "tiny"
        and results[5]["response"]["body"]["usage"]["output_tokens"] <= 8
    )


def test_an_answer_cut_off_inside_its_schema_is_an_error(batch, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"n": 1.50, "prompt": "a"}')
    assert batch("in.jsonl", "-o", "out.jsonl", "--json-schema", '{"const": "abcdef"}', "--max-tokens", 3) == 3
    assert (
        (tmp_path / "out.jsonl")
        .read_text("utf-8")
        .startswith('{"n": 1.50, "prompt": "a", "output": "\\"ab", "error": "line 1: the answer')
    )
    assert (
        batch("in.jsonl", "-o", "out.jsonl", "--json-schema", '{"const": "abcdef"}') == 0
    )  # no row had succeeded, so the flags may change


def test_a_bad_input_is_refused_before_the_model_loads_and_leaves_no_files(batch, tmp_path):
    (tmp_path / "in.jsonl").write_text("\n".join(map(request, "aba")))
    (tmp_path / "in.csv").write_text("a,b\n1,2\n")
    with pytest.raises(ShoalError, match="lines 1 and 3 both have the custom_id 'a'"):
        batch("in.jsonl", "-o", "out.jsonl", model="absent.gguf")
    with pytest.raises(ShoalError, match="no such column"):
        batch("in.csv", "-o", "out.csv", "--template", "{c}", model="absent.gguf")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "in.jsonl"]


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_changes_are_named_and_no_other_file_is_overwritten(batch, tmp_path, monkeypatch, name):
    source, output, model = tmp_path / "in.txt", tmp_path / name, write_folder(tmp_path / "model")
    source.write_text("a\nb\n")

    def run(*flags):
        return batch(source, "-o", output, *SHORT, *flags, model=model)

    def refused(message, *flags):
        before = output.read_bytes()
        with pytest.raises(ShoalError, match=message):
            run(*flags)
        assert output.read_bytes() == before

    output.write_text("notes")
    refused("is not this job's output")
    output.unlink()
    assert run() == 0
    first = output.read_bytes()
    monkeypatch.setattr(registry, "load", None)
    assert run("--threads", 1) == 0 and output.read_bytes() == first
    refused("--temperature changed .* was not given", "--temperature", 0)
    refused("--quant changed", "--quant", "none")
    with closing(JobStore(tmp_path / f"{name}.job")):
        refused("another run is using")
    output.write_bytes(first + b"my own line\n")
    refused("did not write")
    output.unlink()
    assert run() == 0 and output.read_bytes() == first
    write_folder(model, seed=1)
    refused("the model changed")
    source.write_text("a\nc\n")
    refused("the input changed")
    with closing(sqlite3.connect(tmp_path / f"{name}.job")) as sql:
        sql.execute("PRAGMA user_version = 4")
    refused("upgrade Shoal")


def test_the_reading_is_shown_and_can_be_corrected_and_every_line_is_accounted_for(batch, tmp_path):
    text = 'Отчёт\n\nid;text\n1;"Хороший\nчайник"\n;\nid;text\n2;Сломался быстро\n'  # noqa: RUF001
    (tmp_path / "in.csv").write_bytes(text.encode("cp1251"))
    command = "in.csv", "-o", "out.jsonl", "--template", "{text}", *SHORT
    assert batch(*command) == 0
    assert "the header on line 3, the separator semicolon, the encoding cp1251, as in 'Отчёт'" in batch.printed
    counts = (
        "2 rows, 1 continuing a quoted value (first in the row on line 4), 2 of header, 2 above the header, 1 empty"
    )
    assert f"the input has 8 lines: {counts}" in batch.printed
    assert [row["text"] for row in lines(tmp_path / "out.jsonl")] == ["Хороший\nчайник", "Сломался быстро"]  # noqa: RUF001
    with pytest.raises(ShoalError, match="--encoding changed"):
        batch(*command, "--encoding", "koi8-r")
    assert batch(*command, "--encoding", "koi8-r", "--separator", "semicolon", "--header-row", 7, "--restart") == 0
    assert [row["text"] for row in lines(tmp_path / "out.jsonl")] == ["яКНЛЮКЯЪ АШЯРПН"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_csv_has_a_byte_order_mark_unless_its_input_was_plain_utf8(batch, tmp_path, encoding):
    (tmp_path / "in.csv").write_bytes("prompt\ncafé\n".encode(encoding))
    assert batch("in.csv", "-o", "out.csv", *SHORT) == 0
    start = (b"" if encoding == "utf-8" else codecs.BOM_UTF8) + b"prompt,output"
    assert (tmp_path / "out.csv").read_bytes().startswith(start)


def test_a_last_line_with_no_line_break_is_repaired_if_it_was_torn_and_kept_if_it_was_edited(batch, tmp_path):
    (tmp_path / "in.txt").write_text("a\nb\n")
    output = tmp_path / "out.jsonl"
    assert batch("in.txt", "-o", output, *SHORT) == 0
    whole = output.read_bytes()
    for torn in (whole[:-1], whole[:-9], whole[:-9] + b"\0" * 9, whole + b"\0"):
        output.write_bytes(torn)
        assert batch("in.txt", "-o", output, *SHORT) == 0 and output.read_bytes() == whole
    for edited in (whole[:-1].replace(b'"b"', b'"mine"'), whole[:-1] + b" # check", whole + b'{"note": '):
        output.write_bytes(edited)
        with pytest.raises(ShoalError, match="did not write"):
            batch("in.txt", "-o", output, *SHORT)
        assert output.read_bytes() == edited


@pytest.mark.skipif(os.name != "posix", reason="Windows has no such modes")
@pytest.mark.parametrize(("name", "mode"), [("out.jsonl", 0o600), ("out.xlsx", 0o400), ("out.csv", 0o640)])
def test_no_file_of_a_job_is_more_readable_than_its_input(batch, tmp_path, steps, name, mode):
    (folder := tmp_path / "private").mkdir()
    (source := folder / "in.txt").write_text("a\n")
    source.chmod(mode)
    modes = {}

    def look(_=None):
        modes.update((path.name, path.stat().st_mode & 0o777) for path in folder.glob("out*"))

    steps.check = look  # while the job runs, when its journal is there too
    assert (
        batch(source, "-o", folder / name, *SHORT)
        == batch(source, "-o", folder / name, "--max-tokens", 1, "--restart")
        == 0
    )
    look()
    assert {name, f"{name}.job", f"{name}.job-journal", name.replace(".", ".old-1.") + ".job"} <= modes.keys()
    assert all(each & 0o600 == 0o600 and not each & 0o077 & ~(mode | mode >> 1) for each in modes.values()), modes


def test_a_system_message_may_be_a_file_as_a_template_may(batch, tmp_path):
    def answer(name, system):
        assert batch("in.txt", "-o", name, "--system", system, "--temperature", 0, *SHORT) == 0
        with closing(JobStore(tmp_path / f"{name}.job")) as store:
            return store.metadata()["given"]["system"], lines(tmp_path / name)

    (tmp_path / "in.txt").write_text("a\n")
    (tmp_path / "notes.txt").write_bytes(b"Be brief. Cite example.com\r\n")
    assert answer("1.jsonl", "notes.txt") == answer("2.jsonl", "Be brief. Cite example.com")
    with pytest.raises(ShoalError, match=r"--system names 'absent.txt', which can't be read"):
        answer("3.jsonl", "absent.txt")


def test_rows_that_share_a_prefix_run_together(batch, tmp_path, steps):
    (tmp_path / "in.txt").write_text("".join(f"{'abcd'[n % 4] * 300}{n}\n" for n in range(40)))
    assert batch("in.txt", "-o", "out.jsonl", "--max-tokens", 1, "--parallel", 2, "--kv-tokens", 700) == 0
    assert sum(len(span.tokens) for spans in steps.seen for span in spans) < 4 * 320 + 40 * 48


def check_interrupted_job(model, folder, rows, kills, tokens):
    """Kill a job, cut its last line and fill its disk, then compare it with an unbroken run of the same seeds."""
    (folder / "in.jsonl").write_text(
        "".join(json.dumps({"id": n, "prompt": f"Story {n % 50}:"}) + "\n" for n in range(rows))
    )
    output, rng = folder / "out.jsonl", random.Random(0)

    def start(name="out.jsonl", **options):
        flags = "-o", folder / name, "--temperature", 0.8, "--max-tokens", tokens, "--ignore-eos", "--parallel", 4
        command = [sys.executable, "-m", "shoal", "batch", model, folder / "in.jsonl", *flags]
        return subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, encoding="utf-8", **options)

    def size():
        return output.stat().st_size if output.exists() else 0

    for kill in range(kills):
        before = size()
        with start() as process:
            if kill % 4 != 3:  # every fourth kill comes at a random time in start-up
                wait_until(lambda before=before: size() > before or process.poll() is not None, 120)
            time.sleep(rng.uniform(0, 2 if kill % 4 == 3 else 0.3))
            process.kill()
            assert process.wait() == KILLED, process.stderr.read()
        if kill == 0:
            (folder / "whole.jsonl.job").write_bytes((folder / "out.jsonl.job").read_bytes())
            for journal in folder.glob("out.jsonl.job-journal"):
                (folder / "whole.jsonl.job-journal").write_bytes(journal.read_bytes())
        output.write_bytes(output.read_bytes()[: -rng.randrange(1, 9)])
    if os.name == "posix":
        import resource

        limit = (folder / "out.jsonl.job").stat().st_size + 4096
        with start(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))) as process:
            assert "run this again" in process.stderr.read() and process.wait() == 1
    with closing(sqlite3.connect(folder / "whole.jsonl.job")) as sql, sql:
        sql.execute("DELETE FROM results")
    for name in ("out.jsonl", "whole.jsonl"):
        with start(name) as process:
            assert f"{rows:,}/{rows:,} rows" in process.stderr.read() and process.wait() == 0
    assert output.read_bytes() == (folder / "whole.jsonl").read_bytes()
    assert [each["id"] for each in lines(output)] == list(range(rows))
    assert len({each["output"] for each in lines(output)}) > 0.9 * rows


def test_a_job_that_is_killed_and_runs_out_of_disk_gives_the_unbroken_runs_file(tiny, tmp_path):
    check_interrupted_job(tiny, tmp_path, rows=400, kills=2, tokens=100)


@pytest.mark.slow
def test_twenty_kills_on_a_real_model_give_the_unbroken_runs_file(smol, tmp_path):
    check_interrupted_job(smol, tmp_path, rows=300, kills=20, tokens=24)
