import json
import math
import sqlite3
import threading
from contextlib import closing
from dataclasses import replace

import pandas
import pytest
from pydantic import BaseModel

import shoal
from shoal.engine.scheduling.sequence import Sequence
from shoal.jobs.job import Job
from tests.support.adapters import write_adapter
from tests.support.tiny_models.retrieval import TEXTS, write_retriever

SHORT = shoal.Sampling(max_tokens=5, seed=1, ignore_eos=True)


@pytest.fixture(scope="module")
def engine(tiny, tmp_path_factory):
    adapter = write_adapter(tmp_path_factory.mktemp("adapter") / "tuned", tiny, size=1)
    with shoal.Engine(tiny, threads=1, ctx_size=256, parallel=2, adapters={"tuned": adapter}) as engine:
        yield engine


def reply(engine, text, sampling=SHORT, **more):
    return engine.chat([{"role": "user", "content": text}], sampling, **more).text


def test_a_file_is_read_as_the_keywords_say_and_its_reading_is_shown(engine, tmp_path, capsys):
    (tmp_path / "in.csv").write_bytes("text:note\ntext:n\nZoë:1\n".encode("mac-roman"))
    options = {"template": "{text}", "header_row": 2, "separator": ":", "encoding": "mac-roman", "sampling": SHORT}
    rows = engine.batch(str(tmp_path / "in.csv"), tmp_path / "out.csv", **options)
    assert rows == [{"text": "Zoë", "n": "1", "output": reply(engine, "Zoë"), "error": None, "cut_off": True}]
    shown = capsys.readouterr().err
    assert "the encoding mac-roman, as in 'Zoë:1'" in shown and "3 lines: 1 row, 1 of header, 1 above" in shown
    with pytest.raises(shoal.ShoalError, match="`header_row` is for a CSV"):
        engine.batch(["a"], tmp_path / "other.csv", header_row=1)


def test_a_dataframe_keeps_its_index_and_types_and_a_bad_row_fails_alone(engine, tmp_path, capsys):
    dates = pandas.to_datetime(["2020-01-02"] * 3)
    frame = pandas.DataFrame({"text": ["a", "b" * 999, "c"], "day": dates, 7: 1, "output": 0.5}, index=["x", "y", "x"])
    before, options = frame.copy(), {"template": "Is {text}?", "choices": ["yes", "no"]}
    trial = engine.batch(frame, tmp_path / "out.csv", limit=1, progress=False, **options)
    assert len(trial) == 1 and capsys.readouterr().err == ""
    labelled = engine.batch(frame, tmp_path / "out.csv", **options)
    assert "3/3 rows, 1 failed" in capsys.readouterr().err
    assert frame.equals(before) and labelled[frame.columns].equals(before)
    assert labelled["error"].iloc[1].startswith("line 2: ")
    wanted = engine.choose("Is c?", ["yes", "no"])
    assert labelled[["output_2", "confidence"]].iloc[2].tolist() == [wanted.choice, wanted.confidence]
    frame.loc["y", "text"] = "b"
    assert engine.batch(frame, tmp_path / "out.csv", retry_failed=True, **options)["error"].isna().all()
    assert pandas.read_csv(tmp_path / "out.csv")["output_2"].isin(["yes", "no"]).all()


def test_an_interrupted_job_resumes_without_asking_again(engine, tmp_path, monkeypatch, steps):
    rows, add_results = [f"fish {number}" for number in range(6)], Job.add_results
    sampling = replace(
        SHORT, logit_bias={97: -math.inf, 98: 2}, stop_token_ids=[99], repetition_penalty=2, repetition_window=3
    )

    def interrupted(job, results):
        add_results(job, results[: 2 - job.counts().completed])
        if job.counts().completed == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Job, "add_results", interrupted)
        engine.batch(rows, tmp_path / "out.jsonl", sampling=sampling)
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 2
    answered = engine.batch(iter(rows), tmp_path / "out.jsonl", sampling=sampling)
    assert [(row["prompt"], row["output"]) for row in answered] == [(row, reply(engine, row, sampling)) for row in rows]
    assert answered == list(map(json.loads, (tmp_path / "out.jsonl").read_bytes().splitlines()))
    steps.seen.clear()
    assert engine.batch(rows, tmp_path / "out.jsonl", sampling=sampling) == answered and not steps.seen
    with pytest.raises(shoal.ShoalError, match="changed"):
        engine.batch(rows, tmp_path / "out.jsonl", sampling=sampling, adapter="tuned")
    tuned = engine.batch(rows, tmp_path / "out.jsonl", sampling=sampling, adapter="tuned", restart=True)
    assert tuned != answered and tuned[0]["output"] == reply(engine, rows[0], sampling, adapter="tuned")


def test_a_schemas_fields_become_keys(engine, tmp_path):
    class Verdict(BaseModel):
        is_fresh: bool

    greedy, tag = shoal.Sampling(temperature=0), (1, 2)
    (row,) = engine.batch([{"prompt": "a", "tag": tag}], tmp_path / "out.jsonl", schema=Verdict, sampling=greedy)
    assert row["tag"] is tag and row["is_fresh"] is engine.parse("a", Verdict, greedy).is_fresh


def test_an_embedding_model_gives_a_column_of_vectors(tmp_path):
    with shoal.Engine(write_retriever(tmp_path, "bert"), threads=1) as engine:
        assert [row["output"] for row in engine.batch(TEXTS, tmp_path / "out.jsonl")] == engine.embed(TEXTS).tolist()


def test_closing_the_engine_ends_its_job_and_fails_no_row(tiny, tmp_path, steps):
    engine, rows = shoal.Engine(tiny, threads=1, parallel=1), list("abcdef")
    steps.check = lambda _: threading.Thread(target=engine.close).start()
    with pytest.raises(shoal.ShoalError, match="has been closed"):
        engine.batch(rows, tmp_path / "out.jsonl", sampling=SHORT)
    steps.check = lambda _: None
    with shoal.Engine(tiny, threads=1) as engine:
        assert not any(row["error"] for row in engine.batch(rows, tmp_path / "out.jsonl", sampling=SHORT))


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("leave out n", {"sampling": shoal.Sampling(n=2)}),
        ("`limit` is 0", {"limit": 0}),
        ("`template` is 1; it should be a valid string", {"template": 1}),
        ("no adapter is named 'x'", {"adapter": "x"}),
    ],
)
def test_bad_arguments_are_refused_and_leave_no_file(engine, tmp_path, words, options):
    with pytest.raises(shoal.ShoalError, match=words):
        engine.batch(["a"], tmp_path / "out.csv", **options)
    assert not list(tmp_path.iterdir())


def test_a_half_done_job_keeps_the_prompt_that_it_began_with(engine, tmp_path, steps):
    def prompt_of_second_row(name, forgets_version):
        engine.batch(["One.", "Two."], tmp_path / name, choices=["y", "x"], limit=1, progress=False)
        if forgets_version:  # as in the releases that recorded none
            with closing(sqlite3.connect(tmp_path / f"{name}.job")) as store, store:
                assert store.execute("DELETE FROM metadata WHERE name = 'question_version'").rowcount == 1
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Sequence, "reusable_pages", lambda *_: 0)
            steps.seen.clear()
            engine.batch(["One.", "Two."], tmp_path / name, choices=["y", "x"], progress=False)
        return bytes(token for step in steps.seen for span in step for token in span.tokens if token < 256).decode()

    old, new = prompt_of_second_row("old.csv", True), prompt_of_second_row("new.csv", False)
    assert 'Choose one of these labels for the text below: "y", "x"\n\nTwo.' in old and "Label: " in old
    assert 'Two.\n\nAnswer with one of: "x", "y"' in new and "hidden" not in old
