"""How often labels are right, and how many change when their order is reversed, with each version of the prompt.

python -m benchmarks.choices CORPORA [--model 1.7B-Q4_0] [--rows 200] [--speed]

CORPORA is the folder `corpora` of nltk_data. The question is either in each row's text, as with a job's template, or
apart from it, as in /v1/decisions. With --speed, it times `shoal batch --choices` against a schema of the same labels.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.support.files import gguf_file
from benchmarks.support.labelled import LabelledSet, labelled_sets
from shoal.engine.prompts import decision_request, probabilities
from shoal.engine.results import join
from shoal.engine.runner import Runner
from shoal.options import LoadOptions
from shoal.text.chat.questions import PROMPT_VERSION, Question


def decide(runner: Runner, texts: list[str], question: Question) -> tuple[np.ndarray, np.ndarray]:
    """Each text's label and confidence."""
    request = decision_request(runner.model, (([{"role": "user", "content": text}], question) for text in texts))
    chances = np.array([probabilities(result) for result in join(runner.submit(request).mailbox.take())])
    return np.array(question.labels)[chances.argmax(axis=1)], chances.max(axis=1)


def compare_prompts(runner: Runner, sets: list[LabelledSet], rows: int) -> None:
    print("| Set | Question | Prompt | Right | Of the most confident half | Changed |\n|---|---|--:|--:|--:|--:|")
    for each, is_apart, version in product(sets, (False, True), (1, PROMPT_VERSION)):
        texts = [text if is_apart else f"{each.question}\n{text}" for text, _ in each.rows[:rows]]
        (labels, confidence), (again, _) = (
            decide(runner, texts, Question(order, each.question if is_apart else "", version=version))
            for order in (each.labels, each.labels[::-1])
        )
        right = (labels == [label for _, label in each.rows[:rows]])[np.argsort(-confidence)]
        cells = f"{right.mean():.1%} | {right[: len(right) // 2].mean():.0%} | {(labels != again).sum()}"
        print(f"| {each.name} | {'apart' if is_apart else 'in the text'} | {version} | {cells} |", flush=True)


def compare_speed(model: Path, labelled: LabelledSet, rows: int) -> None:
    template, schema = f"{labelled.question}\n{{text}}", {"type": "string", "enum": labelled.labels}
    listed = f"{template}\n\nAnswer with one of: {json.dumps(sorted(labelled.labels))[1:-1]}"
    methods = {
        "warm-up": ["--template", template, "--limit", "1", "--choices", ",".join(labelled.labels)],
        "choices": ["--template", template, "--choices", ",".join(labelled.labels)],
        "schema": ["--template", listed, "--json-schema", json.dumps(schema), "--temperature", "0"],
    }
    with tempfile.TemporaryDirectory() as folder:
        with (source := Path(folder, "rows.csv")).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("text", "truth"), *labelled.rows[:rows]])
        for name, flags in methods.items():
            output, began = Path(folder, f"{name}.jsonl"), time.perf_counter()
            command = [sys.executable, "-m", "shoal", "batch", model, source, "-o", output, "--ctx-size", "512", *flags]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            seconds, answers = time.perf_counter() - began, map(json.loads, output.read_text("utf-8").splitlines())
            right = [row["truth"] == (row.get("label") or row["output"].strip('" \n')) for row in answers]
            print(f"{name:10} {np.mean(right):6.1%} right in {seconds:.1f} s, with loading the model")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("--model", default="1.7B-Q4_0")
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--speed", action="store_true")
    options = parser.parse_args()
    model, sets = gguf_file(options.model), labelled_sets(options.corpora)
    if options.speed:
        return compare_speed(model, sets[0], options.rows)
    with closing(Runner.local(model, LoadOptions(ctx_size=512, kv_tokens=20_000, threads=options.threads))) as runner:
        compare_prompts(runner, sets, options.rows)


if __name__ == "__main__":
    main()
