"""Times whole jobs over HTTP, for Shoal, llama-server and ik_llama.cpp's server, each at its best settings.

python -m benchmarks.whole_jobs --llama FOLDER --ik FOLDER [--embedder MiniLM.gguf] [JOB ...]

Each job gets a fresh server that has loaded its model. A peer's settings are chosen on a small version of the job.
Answers have a fixed length, unless a schema ends them, and no side drafts. The texts are Python's documentation.
"""

import argparse
import itertools
import math
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import httpx

from benchmarks.support.files import gguf_file
from benchmarks.support.peer_programs import Peer, add_peer_flags, chosen_peers
from benchmarks.support.server import serve
from shoal._host import usable_cores

_TEXT = " ".join(word for name in sorted(topics) for word in topics[name].split() if re.search(r"\w", word))
_SENTENCES = list(dict.fromkeys(each for each in re.split(r"(?<=[a-z]\.) (?=[A-Z])", _TEXT) if 60 < len(each) < 200))
_TRIAL_SCALE = 1 / 8
_CLIENTS = 16


def passages(words: int) -> Iterator[str]:
    """Different passages of about this many words."""
    every = " ".join(_SENTENCES).split()
    return (" ".join(every[start : start + words]) for start in range(0, len(every) - words, words))


def user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


class Client:
    def __init__(self, url: str) -> None:
        self._http = httpx.Client(base_url=url, timeout=None, trust_env=False)
        self.usages: list[dict[str, int]] = []

    def post(self, route: str, **body: Any) -> Any:
        reply = self._http.post(route, json=body)
        if not reply.is_success:
            raise SystemExit(f"{route} answered {reply.status_code}: {reply.text[:500]}")
        self.usages.append(reply.json()["usage"])
        return reply.json()

    def chat(self, messages: list[dict[str, str]], tokens: int, **more: Any) -> dict[str, str]:
        body = {"messages": messages, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "cache_prompt": True}
        content = self.post("/v1/chat/completions", **body | more)["choices"][0]["message"]["content"]
        return {"role": "assistant", "content": content}


def together(work: Callable[[Any], object], items: Iterable[Any]) -> None:
    with ThreadPoolExecutor(_CLIENTS) as pool:
        list(pool.map(work, items))


def converse(client: Client, turns: Iterable[str], tokens: int) -> None:
    messages: list[dict[str, str]] = []
    for text in turns:
        messages += [user(text), client.chat([*messages, user(text)], tokens)]


def chat(client: Client, scale: float) -> None:
    converse(client, (f"Explain at length: {each}" for each in _SENTENCES[:4]), round(128 * scale))


def agent(client: Client, scale: float) -> None:
    files = itertools.islice(passages(round(1170 * scale)), 10)
    converse(client, (f"The next file says:\n{each}\nWhat should we do now?" for each in files), round(48 * scale))


def answers(client: Client, scale: float) -> None:
    document = {"role": "system", "content": f"Answer from this document.\n{next(passages(round(1500 * scale)))}"}
    together(lambda text: client.chat([document, user(f"Is this so? {text}")], round(64 * scale)), _SENTENCES[:16])


def rows(client: Client, scale: float) -> None:
    fields = {"topic": {"enum": ["syntax", "objects", "functions", "errors"]}, "for_beginners": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    format = {"type": "json_schema", "json_schema": {"name": "row", "schema": schema}}
    ask = "Give this sentence's topic, and say whether it is for beginners, in JSON."
    together(
        lambda text: client.chat([user(f"{ask}\n{text}")], 64, ignore_eos=False, response_format=format),
        _SENTENCES[: round(200 * scale)],
    )


def evaluation(client: Client, scale: float) -> None:
    """Each question is answered by the chances of its letter, which is all that llama-server can score."""

    def question(index: int) -> str:
        start, *others = (each.split() for each in _SENTENCES[4 * index : 4 * index + 4])
        endings = (f"{letter}. {' '.join(words[-5:])}" for letter, words in zip("ABCD", [start, *others], strict=True))
        return "\n".join([f"How does this end? {' '.join(start[:-5])}", *endings, "Answer:"])

    examples = "".join(f"{question(index)} A\n\n" for index in range(5))
    together(
        lambda index: client.chat([user(examples + question(index))], 1, logprobs=True, top_logprobs=10),
        range(5, 5 + round(100 * scale)),
    )


def indexing(client: Client, scale: float) -> None:
    words, lengths = " ".join(_SENTENCES).split(), itertools.cycle([30, 90, 50, 70])
    chunks = [" ".join(words[15 * index :][: next(lengths)]) for index in range(round(1024 * scale))]
    together(lambda start: client.post("/v1/embeddings", input=chunks[start : start + 32]), range(0, len(chunks), 32))


@dataclass(frozen=True)
class Job:
    title: str
    run: Callable[[Client, float], None]
    context: int
    slots: tuple[int, ...]  # that a peer may be fastest with


JOBS = {
    "chat": Job("A chat of four turns", chat, 2048, (1,)),
    "agent": Job("An agent's ten turns, up to 16,000 tokens", agent, 17_408, (1,)),
    "answers": Job("16 answers to one document", answers, 2560, (1,)),  # each further slot reads the document again
    "rows": Job("200 rows with a schema", rows, 256, (16,)),
    "evaluation": Job("100 multiple-choice questions after five examples", evaluation, 1024, (1, 4)),
    "indexing": Job("Embedding 1,024 passages", indexing, 256, (4, 16)),
}


def timed(server: AbstractContextManager[str], job: Job, scale: float) -> tuple[float, Client]:
    with server as url:
        client = Client(url)
        if job.run is indexing:
            client.post("/v1/embeddings", input="Warm up.")
        else:
            client.chat([user("Warm up.")], 2)
        client.usages.clear()
        began = time.perf_counter()
        try:
            job.run(client, scale)
        except httpx.TransportError:  # the server has crashed
            return math.inf, client
        return time.perf_counter() - began, client


@contextmanager
def shoal_server(path: Path, job: Job, threads: int) -> Iterator[str]:
    with serve(path, "--threads", threads, "--ctx-size", job.context, "--no-drafts", "--disk-cache", 0) as server:
        yield server.url


def peer_server(peer: Peer, setting: list[object], path: Path, job: Job, threads: int) -> AbstractContextManager[str]:
    # The agent's context is longer than the model's own, to which llama-server would cut it.
    common = ["--override-kv", f"llama.context_length=int:{max(job.context, 8192)}", "--jinja"]
    return peer.serve("-m", path, "-t", threads, *(["--embeddings"] if job.run is indexing else common), *setting)


def best_setting(peer: Peer, path: Path, job: Job, threads: int) -> list[object]:
    settings = [[*each, "-np", slots, "-c", slots * job.context] for each in peer.settings for slots in job.slots]
    return min(settings, key=lambda each: timed(peer_server(peer, each, path, job, threads), job, _TRIAL_SCALE)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--model", default="1.7B-Q4_K_M")
    parser.add_argument("--embedder", type=Path, help="a GGUF file; without one, indexing is left out")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--runs", type=int, default=3)
    add_peer_flags(parser)
    options = parser.parse_args()
    peers = chosen_peers(options)
    print(f"| Seconds for | Shoal | {''.join(f'{peer.name} | ' for peer in peers)}Ratio to the faster |")
    print(f"|---|{'--:|' * (len(peers) + 2)}")
    for name in options.jobs or [name for name in JOBS if name != "indexing" or options.embedder]:
        job, path = JOBS[name], (options.embedder if name == "indexing" else gguf_file(options.model)).resolve()
        settings = {peer.name: best_setting(peer, path, job, options.threads) for peer in peers}
        servers = {"Shoal": shoal_server} | {
            peer.name: partial(peer_server, peer, settings[peer.name]) for peer in peers
        }
        runs: dict[str, list[tuple[float, Client]]] = {side: [] for side in servers}
        for _, side in itertools.product(range(options.runs), servers):
            runs[side].append(timed(servers[side](path, job, options.threads), job, 1))
        ours, *theirs = (statistics.median(seconds for seconds, _ in each) for each in runs.values())
        figures = " | ".join(f"{seconds:.1f}" if seconds < math.inf else "crashes" for seconds in (ours, *theirs))
        print(f"| {job.title} | {figures} | {f'{min(theirs) / ours:.2f}' if theirs else ''} |", flush=True)
        for side, ((_, client), *_) in runs.items():
            read, written = (
                [each.get(f"{key}_tokens", 0) for each in client.usages] for key in ("prompt", "completion")
            )
            counts = f"prompts of {sum(read):,} tokens, at most {max(read, default=0):,}; answers of {sum(written):,}"
            print(f"  {side}: {counts}", *settings.get(side, ()), file=sys.stderr)


if __name__ == "__main__":
    main()
