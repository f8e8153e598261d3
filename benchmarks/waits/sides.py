"""What a case is, and how its sides are started."""

import json
import os
import random
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.support.files import FOLDER
from benchmarks.support.peer_programs import Peer
from benchmarks.support.server import HTTP, serve
from benchmarks.support.timing import timed
from shoal import Engine


@dataclass(frozen=True, eq=False)
class Side:
    name: str
    work: Callable[[Any], Any]  # from a case's input to the result that the case checks
    is_cold: bool = False  # it starts a program each time
    is_warm: bool = False  # it has done such work already


Contest = tuple[Side, Sequence[Side]]  # one of Shoal's interfaces, and its peers


def post(url: str, route: str, **body: Any) -> Any:
    reply = HTTP.post(url + route, json=body)
    if not reply.is_success:
        raise SystemExit(f"{route} answered {reply.status_code}: {reply.text[:500]}")
    return reply.json()


def _output_of(command: Sequence[object], **environment: str) -> str:
    arguments = [str(each) for each in command]
    done = subprocess.run(
        arguments, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", env=os.environ | environment
    )
    if done.returncode:
        raise SystemExit(f"{' '.join(arguments):.200} failed:\n{done.stderr[-2000:]}")
    return done.stdout


@dataclass(frozen=True)
class Rig:
    """Starts one case's programs, which end with `stack`."""

    peers: Sequence[Peer]  # llama.cpp first
    python: str  # has torch
    threads: int
    folder: Path  # temporary
    stack: ExitStack
    counter: Iterator[int]

    def new_path(self, suffix: str) -> Path:
        return self.folder / f"{next(self.counter)}{suffix}"

    def server(self, model: object) -> str:
        return self.stack.enter_context(serve(model, "--threads", self.threads, "--no-drafts", "--disk-cache", 0)).url

    def engine(self, model: str | Path) -> Engine:
        return self.stack.enter_context(Engine(model, threads=self.threads, drafts=False))

    def command(self, *arguments: object) -> str:
        command = [sys.executable, "-m", "shoal", *arguments, "--threads", self.threads, "--no-drafts"]
        return _output_of(command, SHOAL_HOME=str(self.folder), PYTHONUTF8="1")

    def batch(self, model: Path, lines: str, *flags: object) -> list[dict[str, Any]]:
        """The output of `shoal batch` for these lines of JSON."""
        source, output = self.new_path(".jsonl"), self.new_path(".jsonl")
        source.write_text(lines, encoding="utf-8")
        self.command("batch", model, source, "-o", output, *flags)
        return [json.loads(line) for line in output.read_bytes().splitlines()]

    def library(self, name: str, task: str, model: Path) -> Side:
        """A side that runs one of `torch_peers`' tasks."""
        command = [self.python, "-P", Path(__file__).with_name("torch_peers.py"), task, model, str(self.threads)]
        process = self.stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))

        def answer() -> Any:
            return json.loads(process.stdout.readline() or sys.exit(f"{name} failed; does --python have it?"))

        def work(given: Any) -> Any:
            process.stdin.write(json.dumps(given, default=str).encode() + b"\n")
            process.stdin.flush()
            return answer()

        answer()  # it has loaded, and so won't slow another side
        return Side(name, work)

    def converted(self, folder: Path, name: str, *flags: str) -> Path:
        """A model as llama.cpp converts it. The end of its name is the format."""
        if not (path := FOLDER / f"{name}.gguf").exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            converter, unfinished = self.peers[0].programs.parents[1] / "convert_hf_to_gguf.py", f"{path}.partial"
            format = name.rsplit("-", 1)[1].lower()
            _output_of([self.python, converter, folder, "--outfile", unfinished, "--outtype", format, *flags])
            Path(unfinished).rename(path)
        return path.resolve()


class Case(ABC):
    title: str  # with a place for the size
    size: int  # the usual one
    repeats: float = 1  # rounds to a run: more for work of milliseconds, and fewer for work of many seconds
    pause = 0.05  # before each side's turn, while the last one's threads come to rest
    warms_each_size = False

    def __init__(self, rig: Rig, largest_scale: int) -> None:
        self.rig, self.largest, self.random = rig, self.size * largest_scale, random.Random(0)

    @abstractmethod
    def contests(self) -> list[Contest]:
        """Start the sides."""

    @abstractmethod
    def new_input(self, size: int) -> Any:
        """One that no side has seen."""

    @abstractmethod
    def is_done(self, given: Any, result: Any, other: Any) -> bool:
        """Whether a result shows that the work was done. `other` is the result of the round's first side."""

    def round(self, sides: Sequence[Side], size: int) -> dict[Side, float]:
        """Each side's seconds for one new input."""
        given, results = self.new_input(size), []
        seconds = {side: timed(lambda side=side: results.append(side.work(given)), self.pause)() for side in sides}
        for side, result in zip(sides, results, strict=True):
            if not self.is_done(given, result, results[0]):
                raise SystemExit(
                    f"{self.title.format(size)}: {side.name} gave {result!r:.400}\n"
                    f"{sides[0].name} gave {results[0]!r:.400}"
                )
        return seconds

    def peer_servers(
        self, ask: Callable[[str, Any], Any], *flags: object, only_llama: bool = False, is_tuned: bool = True
    ) -> tuple[list[Side], Side]:
        """Each peer's server at its best settings, and a side that starts the fastest of them anew each time."""
        rig, best = self.rig, []
        for peer in rig.peers[: 1 if only_llama else None]:
            trials = []
            for setting in peer.settings[: None if is_tuned else 1]:
                start = partial(peer.serve, *flags, *setting, "-t", rig.threads, "--cache-ram", 0)
                stack = rig.stack.enter_context(ExitStack())
                side = Side(peer.name, partial(ask, stack.enter_context(start())), is_warm=True)
                seconds = self.round([side], self.size)[side]
                if seconds < 1:  # so short that warming up matters
                    seconds = self.round([side], self.size)[side]
                trials.append((seconds, side, start, stack, setting))
            fastest, *slower = sorted(trials, key=lambda trial: trial[0])
            for *_, stack, _ in slower:
                stack.close()
            print(f"  {peer.name} runs with", *fastest[-1], file=sys.stderr)
            best.append(fastest)
        _, winner, start, *_ = min(best, key=lambda trial: trial[0])

        def from_cold(given: Any) -> Any:
            with start("--no-warmup") as url:
                return ask(url, given)

        return [side for _, side, *_ in best], Side(f"{winner.name}, from its start", from_cold, is_cold=True)


def batch_lines(route: str, bodies: Sequence[dict[str, Any]]) -> str:
    """Requests as the lines of OpenAI's Batch API."""
    lines = ({"custom_id": str(at), "method": "POST", "url": route, "body": body} for at, body in enumerate(bodies))
    return "\n".join(map(json.dumps, lines))


def in_parallel(work: Callable[[Any], Any], items: Sequence[Any], clients: int) -> list[Any]:
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(work, items))
