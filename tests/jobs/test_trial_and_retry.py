import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from shoal._errors import ShoalError
from shoal.jobs.job import Job
from tests.support.models import write_folder
from tests.support.platforms import KILLED
from tests.support.serving import wait_until


def table(name):
    with Path(name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_a_trial_answers_the_first_rows_and_the_job_goes_on_from_them(batch, script, steps):
    Path("in.txt").write_text("".join(f"{'zyx'[n % 3] * 200} [red]{n}\n" for n in range(9)))
    script("\x1b[2Jfine")
    assert batch("in.txt", "-o", "out.csv", "--limit", 4) == 0
    assert [row["prompt"][-1] for row in table("out.csv")] == list("0123")
    assert batch.printed.count("[2Jfine") == 4 and "\x1b" not in batch.printed
    assert re.search(r"5 of 9 rows are left, about \d:\d\d:\d\d", batch.printed)
    steps.seen.clear()
    assert batch("in.txt", "-o", "out.csv", "--limit", 2) == 0
    assert not steps.seen and batch.printed.count("[2Jfine") == 2 and len(table("out.csv")) == 4
    script("later")
    assert batch("in.txt", "-o", "out.csv") == 0
    assert [row["output"] for row in table("out.csv")] == ["\x1b[2Jfine"] * 4 + ["later"] * 5
    assert "left, about" not in batch.printed


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_a_restart_takes_the_new_prompt_and_keeps_the_earlier_job_whole(batch, script, suffix):
    Path("in.csv").write_text("a\n1\n2\n3\n")
    output, old = Path(f"out{suffix}"), Path(f"out.old-1{suffix}")
    script("first")
    assert batch("in.csv", "-o", output, "--template", "One {a}", "--limit", 2) == 0
    trial, files = output.read_bytes(), set(Path().iterdir())
    with pytest.raises(ShoalError, match=r"--template changed .* use --restart"):
        batch("in.csv", "-o", output, "--template", "Two {a}")
    with pytest.raises(ShoalError, match="no such column"):
        batch("in.csv", "-o", output, "--template", "Two {typo}", "--restart")
    assert output.read_bytes() == trial and set(Path().iterdir()) == files
    script("second")
    assert batch("in.csv", "-o", output, "--template", "Two {a}", "--restart", "--limit", 1) == 0
    script("third")  # the same command resumes, and doesn't start once more
    assert batch("in.csv", "-o", output, "--template", "Two {a}", "--restart") == 0
    assert re.findall("first|second|third", output.read_text("utf-8")) == ["second", "third", "third"]
    assert old.read_bytes() == trial and batch("in.csv", "-o", old, "--template", "One {a}") == 0
    assert re.findall("first|second|third", old.read_text("utf-8")) == ["first", "first", "third"]
    output.write_bytes(edited := output.read_bytes() + b"my note\n")
    other = write_folder("other", seed=1)
    assert batch("in.csv", "-o", output, "--template", "Two {a}", "--restart", model=other) == 0
    assert Path(f"out.old-2{suffix}").read_bytes() == edited and output.read_text("utf-8").count("third") == 3


def test_a_retry_runs_only_the_failed_rows_and_allows_only_what_they_need(batch, script):
    def run(text, *flags):
        Path("in.csv").write_text(f"prompt,note\n{text}")
        return batch("in.csv", "-o", "out.csv", *flags)

    def refused(message, *arguments):
        with pytest.raises(ShoalError, match=message):
            run(*arguments)

    rows, retry = f"a,1\n,2\n{'x' * 300},3\n", ("--retry-failed", "--ctx-size", 512)
    script("first")
    assert run(rows, "--ctx-size", 128) == 3 and "--retry-failed" in batch.printed
    refused("--ctx-size changed .* use --retry-failed", rows, "--ctx-size", 512)
    refused("^--temperature changed", rows, *retry, "--temperature", 0, "--max-tokens", 50)
    refused("^--quant changed", rows, *retry, "--quant", "none")
    refused("line 2 has already used", rows, *retry, "--max-tokens", 2)
    refused("line 2 has already used", rows, "--retry-failed", "--ctx-size", 16)
    refused("line 2 of the input has changed or moved", rows.replace("a,", "b,"), *retry)
    refused("line 2 of the input has changed or moved", "\n" + rows, *retry)
    refused("give one of them", rows, *retry, "--restart")
    assert run(rows, "--ctx-size", 128) == 3 and "3 of 3 rows are done" in batch.printed
    script("second")
    mended = rows.replace(",2", "b,2").replace(",1", ",one")
    assert run(mended, *retry) == run(mended, "--ctx-size", 512) == 0
    assert [(row["note"], row["output"], row["error"]) for row in table("out.csv")] == [
        ("one", "first", ""),
        ("2", "second", ""),
        ("3", "second", ""),
    ]


def test_an_answer_that_is_cut_off_is_marked_and_a_higher_limit_finishes_it(batch, script, monkeypatch):
    Path("in.txt").write_text("a\nb\n")
    for output in ("out.csv", "out.jsonl"):
        script('"')
        assert batch("in.txt", "-o", output, "--max-tokens", 4, "--limit", 1) == 0
        script("a long answer")
        assert batch("in.txt", "-o", output, "--max-tokens", 4) == 0 and "1 of the answers are cut off" in batch.printed
    assert [json.loads(line).get("cut_off") for line in Path("out.jsonl").read_text("utf-8").splitlines()] == [
        None,
        True,
    ]
    header = ["prompt", "output", "error"]
    assert list(table("out.csv")[0]) == [*header, "cut_off"] and table("out.csv")[1]["cut_off"].lower() == "true"
    before = Path("out.csv").read_bytes()
    with pytest.raises(ShoalError):  # the model can't load, so the cut-off answer and its limit must stay
        batch("in.txt", "-o", "out.csv", "--retry-failed", "--max-tokens", 40, "--draft", "./absent.gguf")
    assert batch("in.txt", "-o", "out.csv", "--max-tokens", 4) == 0 and Path("out.csv").read_bytes() == before
    assert batch("in.txt", "-o", "out.csv", "--retry-failed", "--max-tokens", 40) == 0
    assert table("out.csv") == [
        dict(zip(header, row, strict=True)) for row in (["a", '"', ""], ["b", "a long answer", ""])
    ]


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl"])
def test_a_cut_off_answer_stays_until_the_one_that_finishes_it_is_stored(batch, script, monkeypatch, output):
    def interrupt(job, results):
        add_results(job, results[:1])
        if results:
            raise KeyboardInterrupt

    def answers():
        return re.findall("a long answer|a lo", Path(output).read_text("utf-8"))

    Path("in.txt").write_text("a\nb\nc\n")
    script("a long answer")
    assert batch("in.txt", "-o", output, "--max-tokens", 4) == 0
    add_results = Job.add_results
    with monkeypatch.context() as patch:
        patch.setattr(Job, "add_results", interrupt)
        assert batch("in.txt", "-o", output, "--max-tokens", 40, "--retry-failed") == 130
    assert answers() == ["a lo"] * 3
    with pytest.raises(ShoalError, match="--system changed"):
        batch("in.txt", "-o", output, "--max-tokens", 40, "--system", "Other")
    assert batch("in.txt", "-o", output, "--max-tokens", 40) == 0 and "1 of 3 rows are done" in batch.printed
    assert answers() == ["a long answer"] * 3


def test_a_trial_a_kill_a_resume_and_a_retry_give_the_file_of_one_clean_run(batch, tiny):
    prompts = [f"Story {n}:" + "x" * 300 * (n % 25 == 3) for n in range(80)]
    source, output = Path("in.jsonl"), Path("out.jsonl")
    mended = "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts)
    source.write_text(mended.replace('"Story 7:"}', '"Story 7:'))
    flags, small = ("--seed", 3, "--temperature", 1), ("--ctx-size", 256, "--max-tokens", 100)
    assert batch(source, "-o", output, *flags, *small, "--limit", 10) == 3
    command = [sys.executable, "-m", "shoal", "batch", tiny, source, "-o", output, *flags, *small, "--parallel", 1]
    with subprocess.Popen(list(map(str, command))) as process:
        wait_until(lambda: output.read_bytes().count(b"\n") > 10 or process.poll() is not None, 120)
        process.kill()
    assert process.returncode == KILLED and output.read_bytes().count(b"\n") < len(prompts)
    assert batch(source, "-o", output, *flags, *small) == 3
    assert 0 < output.read_text("utf-8").count('"cut_off": true') < len(prompts) - 7
    source.write_text(mended)
    large = "--ctx-size", 512, "--max-tokens", 130
    assert batch(source, "-o", output, *flags, *large, "--retry-failed") == 0
    assert batch(source, "-o", "clean.jsonl", *flags, *large) == 0
    assert output.read_bytes() == Path("clean.jsonl").read_bytes()
