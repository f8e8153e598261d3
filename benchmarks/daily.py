"""Shoal as one person's daily tool: `shoal run` beside a server, memory after unloading, and a PDF on a real model.

python -m benchmarks.daily [terminal] [unloading] [documents]
"""

import base64
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
from playwright.sync_api import expect, sync_playwright

from benchmarks.support.arguments import selected
from benchmarks.support.server import HTTP, serve
from tests.support.documents import REPORT, pdf
from tests.support.models import SMOL

MODEL, QUESTION = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "What is the name of the club's boat?"
SHOAL = [sys.executable, "-m", "shoal"]


def terminal(home: Path) -> None:
    """From the command to its first byte of output, with a new prompt each time."""
    with serve(MODEL, home=home):
        for flags in ([], ["--local"]):
            runs = []
            for number in range(5):
                command = [*SHOAL, "run", MODEL, f"Tell story {number}.", "--max-tokens", "20", *flags]
                began = time.perf_counter()
                with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
                    os.read(process.stdout.fileno(), 1)
                    runs.append((time.perf_counter() - began, psutil.Process(process.pid).memory_info().rss))
                    process.stdout.read()
            seconds, memory = map(median, zip(*runs, strict=True))
            print(f"{' '.join(['shoal run', *flags])}: first token after {seconds:.2f} s, in {memory / 1e6:,.0f} MB")


def unloading(home: Path) -> None:
    body = {"model": SMOL, "prompt": "Hello", "stream": False, "keep_alive": 0, "options": {"num_predict": 3}}
    with serve(home=home) as server:
        sizes = []
        for _ in range(50):
            HTTP.post(f"{server.url}/api/generate", json=body).raise_for_status()
            time.sleep(0.6)
            sizes.append(server.process.memory_info().rss / 1e6)
    print(
        f"after the first unloading {sizes[0]:.0f} MB, after the 50th {sizes[-1]:.0f} MB, at most {max(sizes):.0f} MB"
    )


def documents(home: Path) -> None:
    (path := home / "report.pdf").write_bytes(data := pdf(*REPORT))
    (home / "rows.csv").write_text("file\nreport.pdf\n")
    encoded, greedy, answers = base64.b64encode(data).decode(), ["--temperature", "0", "--max-tokens", "30"], {}
    with serve(MODEL, home=home) as server, sync_playwright() as playwright:

        def ask(route: str, part: dict[str, object]) -> dict:
            messages = [{"role": "user", "content": [part, {"type": "text", "text": QUESTION}]}]
            return HTTP.post(server.url + route, json={"messages": messages, "max_tokens": 30, "temperature": 0}).json()

        file, source = {"filename": path.name, "file_data": encoded}, {"type": "base64", "data": encoded}
        answers["OpenAI"] = ask("/v1/chat/completions", {"type": "file", "file": file})["choices"][0]["message"][
            "content"
        ]
        answers["Anthropic"] = ask("/v1/messages", {"type": "document", "source": source})["content"][0]["text"]
        answers["--attach"] = subprocess.check_output(
            [*SHOAL, "run", MODEL, QUESTION, "--attach", path, *greedy], text=True
        )
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(server.url)
        page.locator("#composer input[type=file]").set_input_files(path)
        expect(page.locator("#composer .file")).to_be_visible()
        page.get_by_label("Message", exact=True).fill(QUESTION)
        page.get_by_label("Message", exact=True).press("Enter")
        expect(page.locator(".message").last).to_contain_text("tokens", timeout=120_000)  # in its line of figures
        expect(page.get_by_role("button", name="Send")).to_be_visible(timeout=120_000)
        answers["dashboard"] = page.locator(".message").last.inner_text()
    job = [home / "rows.csv", "-o", home / "out.csv", "--document-column", "file", "--template", QUESTION]
    subprocess.run([*SHOAL, "batch", MODEL, *job, *greedy], check=True, capture_output=True)
    answers["job"] = (home / "out.csv").read_text().splitlines()[1]
    for way, answer in answers.items():
        print(f"{way:10} {'right' if 'Silver Darling' in answer else 'WRONG'}: {' '.join(answer.split())[:90]}")


if __name__ == "__main__":
    for benchmark in selected(__doc__, terminal, unloading, documents):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["SHOAL_HOME"] = folder
            benchmark(Path(folder))
