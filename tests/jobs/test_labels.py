import csv
import json
from collections import Counter
from pathlib import Path

import pytest

from shoal._errors import ShoalError
from shoal.jobs.store import RowResult
from shoal.jobs.summary import column_reader, summarise

CHOICES = ["no", "not sure, really", "yes"]
FLAGS = "--template", "Is {text} good?", "--system", "Be fair", "--choices", 'no, "not sure, really",yes'


def test_each_row_gets_the_label_and_confidence_that_the_route_gives(batch, tiny_server):
    Path("in.csv").write_text("text,Known\ntea,NO \n,yes\nrain,yes\nsun,\nfog,perhaps\n")
    assert batch("in.csv", "-o", "out.csv", *FLAGS, "--truth-column", "known", "--limit", 2) == 3
    assert "line text output confidence known" in batch.printed and "3 failed: it has nothing" in batch.printed
    assert batch("in.csv", "-o", "out.csv", *FLAGS, "--truth-column", "known") == 3
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert list(rows[0]) == ["text", "Known", "output", "confidence", "error"]
    assert list(rows.pop(1).values()) == ["", "yes", "", "", "line 3: it has nothing in text"]
    for row in rows:
        chat = [{"role": "system", "content": "Be fair"}, {"role": "user", "content": f"Is {row['text']} good?"}]
        question = {"type": "choice", "instructions": "", "choices": [{"value": each} for each in CHOICES]}
        (answer,) = tiny_server.openai.decisions.create(model="tiny", input=chat, questions=[question]).answers
        assert (row["output"], float(row["confidence"])) == (answer.choice, pytest.approx(answer.confidence, abs=1e-4))
    counts, right = Counter(row["output"] for row in rows), (rows[0]["output"] == "no") + (rows[1]["output"] == "yes")
    assert " ".join(f"{label} {counts[label]} {counts[label] / 4:.1%}" for label in CHOICES) in batch.printed
    assert f"({right} of 2)" in batch.printed and "none of the choices, as in 'perhaps'" in batch.printed


def test_known_answers_may_be_added_to_a_finished_job(batch, steps):
    Path("in.csv").write_text("text\ntea\nrain\n")
    assert batch("in.csv", "-o", "out.jsonl", *FLAGS) == 0
    first = json.loads(Path("out.jsonl").read_text().splitlines()[0])
    Path("in.csv").write_text(f'known,text\n"{first["output"]}",tea\n,rain\n')
    steps.seen.clear()
    for flags in (["--retry-failed"], []):
        assert batch("in.csv", "-o", "out.jsonl", *FLAGS, "--truth-column", "known", *flags) == 0
        assert "accuracy 100.0% (1 of 1)" in batch.printed and not steps.seen


def test_the_accuracy_and_the_confusion_table_count_rows_with_a_known_answer():
    rows = [
        ("a", "a", 0.9),
        ("a", "b", 0.5),
        (" B", "b", 0.8),
        ("b", "a", 0.7),
        ("a", "b", 0.6),
        ("", "a", 1),
        (7, "a", 1),
    ]
    results = [
        RowResult(line, json.dumps({"Right answer": known}), 200, {"answers": [{"choice": output, "confidence": p}]})
        for line, (known, output, p) in enumerate(rows)
    ]
    truth = column_reader({"kind": "records", "columns": ["Right answer"]}, "right_answer", "--truth-column")
    summary = summarise([*results, RowResult(9, "{}", 400, {})], "abc", truth)
    assert summary.counts == {"a": 4, "b": 3, "c": 0} and summary.other_answers == {"7": 1}
    assert summary.confusion == {("a", "a"): 1, ("a", "b"): 2, ("b", "b"): 1, ("b", "a"): 1}
    assert (summary.correct, summary.checked, summary.confident_accuracy) == (2, 5, 2 / 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--choices", "a"], "2 to 255 labels"),
        (["--choices", ""], "2 to 255 labels"),
        (["--choices", "a,,b"], "is empty"),
        (["--choices", "a,b, a"], "'a' twice"),
        (["--choices", "a\nb"], "one line"),
        (["--choices", "a,b", "--json-schema", "{}"], "samples nothing; leave out --json-schema"),
        (["--choices", "a,b", "--temperature", 0, "--seed", 1], "leave out --temperature and --seed"),
        (["--truth-column", "known"], "add those"),
        (["--choices", "a,b", "--truth-column", "label"], "no such column; its columns are 'prompt', 'known'"),
    ],
)
def test_flags_that_cannot_label_are_refused_before_the_model_loads(batch, flags, message):
    Path("in.csv").write_text("prompt,known\na,b\n")
    with pytest.raises(ShoalError, match=message):
        batch("in.csv", "-o", "out.csv", *flags, model="absent.gguf")
    assert list(Path().iterdir()) == [Path("in.csv")]
