"""Third-party tools against a real server. Each must be on the PATH.

python -m benchmarks.clients [lm_eval] [guidellm] [schemathesis]
"""

import json
import random
import subprocess
import tempfile
from pathlib import Path

from benchmarks.support.arguments import selected
from benchmarks.support.server import serve
from tests.support.models import SMOL, write_folder


def run(folder: Path, *command: object) -> str:
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)
    return done.stdout


def lm_eval(folder: Path) -> None:
    """Sums, on which a small model is often close between two answers."""
    rng, rows = random.Random(0), []
    for _ in range(100):
        a, b = rng.randrange(2, 12), rng.randrange(2, 12)
        choices = [str(a + b + error) for error in rng.sample([0, -1, 1, 2], 4)]
        rows.append({"question": f"{a} + {b} =", "choices": choices, "answer": choices.index(str(a + b))})
    (folder / "sums.json").write_text(json.dumps(rows))
    task = {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "sums.json"}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "sums.yaml").write_text(json.dumps(task))

    def scores(name: str, model: str, settings: str) -> list[float]:
        flags = "--tasks", "sums", "--include_path", ".", "--device", "cpu", "--batch_size", 16, "--log_samples"
        run(folder, "lm_eval", "--model", model, "--model_args", settings, "--output_path", name, *flags)
        lines = next(folder.glob(f"{name}/*/samples_*.jsonl")).read_text().splitlines()
        samples = sorted(map(json.loads, lines), key=lambda sample: sample["doc_id"])
        print(f"lm-eval, {name}: accuracy {sum(sample['acc'] for sample in samples) / len(samples):.2f}")
        return [float(score) for sample in samples for score, _ in sample["filtered_resps"]]

    expected = scores("hf", "hf", f"pretrained={SMOL},dtype=float32")
    with serve(SMOL, "--quant", "none") as server:
        for tokenizer in ("huggingface", "remote"):
            settings = f"model={SMOL},base_url={server.url}/v1/completions,tokenizer_backend={tokenizer}"
            given = scores(f"{tokenizer}-tokenizer", "local-completions", settings)
            print(f"  log-likelihoods within {max(abs(a - b) for a, b in zip(given, expected, strict=True)):.4f}")


def guidellm(folder: Path) -> None:
    with serve(SMOL) as server:
        settings = {
            "backend": f"openai_http,target={server.url}",
            "profile": "concurrent,streams=8",
            "constraint": "max_requests,count=48",
            "data": "synthetic_text,prompt_tokens=64,output_tokens=32",
            "output": "json,path=report.json",
        }
        run(folder, "guidellm", "run", *(f"--{name}=kind={value}" for name, value in settings.items()))
    metrics = json.loads((folder / "report.json").read_text())["benchmarks"][0]["metrics"]
    print(f"guidellm: {metrics['request_totals']}, {metrics['output_token_count']['successful']['mean']} tokens each")


def schemathesis(folder: Path) -> None:
    """Fuzzes every route but /cluster/events, a stream that never ends."""
    with serve(write_folder(folder / "tiny")) as server:
        flags = "--checks", "not_a_server_error", "--exclude-path", "/cluster/events", "--max-time", 240, "--seed", 0
        try:
            report = run(folder, "schemathesis", "run", f"{server.url}/openapi.json", *flags)
            print(report.partition("SUMMARY")[2].strip("= \n"))
        finally:
            print(f"errors and 5xx in the server's log: {server.faults()[:20]}")


if __name__ == "__main__":
    for check in selected(__doc__, lm_eval, guidellm, schemathesis):
        with tempfile.TemporaryDirectory() as root:
            check(Path(root))
