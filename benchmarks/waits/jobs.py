"""The cases that keep SmolLM2-135M busy: a job of short rows, and long prompts that the disk cache saves."""

import json
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.disk_cache import complete_together, new_prompts, servers_off_and_on
from benchmarks.support.server import HTTP, ServerProcess
from benchmarks.waits.sides import Case, Contest, Side, batch_lines, in_parallel, post
from benchmarks.whole_jobs import passages, user
from shoal import Sampling
from shoal.checkpoints.locate import locate
from tests.support.models import SMOL

_SLOTS, _ANSWER_TOKENS = 16, 2
_CHAT = "/v1/chat/completions"


def _small_model(case: Case) -> Path:
    return case.rig.converted(locate(SMOL), "135M-Q8_0")


def _content(reply: dict[str, Any]) -> str:
    return reply["choices"][0]["message"]["content"]


class ShortRows(Case):
    """A result is each row's answer."""

    title, size = "A job of {} rows of six words, with answers of two tokens", 20

    def contests(self) -> list[Contest]:
        rig, path = self.rig, _small_model(self)
        flags = "-m", path, "-np", _SLOTS, "-c", _SLOTS * 256, "--jinja"
        (servers, cold), engine = self.peer_servers(self._ask, *flags), rig.engine(path)

        def call(texts: list[str]) -> list[str]:
            sampling = Sampling(max_tokens=_ANSWER_TOKENS, temperature=0, ignore_eos=True)
            rows = engine.batch(texts, rig.new_path(".jsonl"), sampling=sampling, progress=False)
            return [row["output"] for row in rows]

        def run(texts: list[str]) -> list[str]:
            lines = "\n".join(json.dumps({"prompt": text}) for text in texts)
            rows = rig.batch(path, lines, "--max-tokens", _ANSWER_TOKENS, "--temperature", 0, "--ignore-eos")
            return [row["output"] for row in rows]

        return [
            (Side("The Batch API", partial(self._submit, rig.server(path))), servers),
            (Side("Python", call), servers),
            (Side("`shoal batch`", run, is_cold=True), [cold]),
        ]

    def new_input(self, size: int) -> list[str]:
        words = " ".join(passages(1000)).split()
        return [" ".join(self.random.choices(words, k=6)) for _ in range(size)]

    def is_done(self, given: list[str], result: list[str], other: list[str]) -> bool:
        """Rounding differs, and so may a few answers."""
        same = sum(a.strip() == b.strip() for a, b in zip(result, other, strict=False))
        return len(result) == len(given) and all(result) and same > len(given) / 2

    @staticmethod
    def _body(text: str) -> dict[str, Any]:
        return {"messages": [user(text)], "max_tokens": _ANSWER_TOKENS, "temperature": 0, "ignore_eos": True}

    def _ask(self, url: str, texts: list[str]) -> list[str]:
        replies = in_parallel(lambda text: post(url, _CHAT, **self._body(text), cache_prompt=True), texts, _SLOTS)
        return [_content(reply) for reply in replies]

    def _submit(self, url: str, texts: list[str]) -> list[str]:
        lines = batch_lines(_CHAT, [self._body(text) for text in texts]).encode()
        file = HTTP.post(f"{url}/v1/files", files={"file": ("rows.jsonl", lines)}, data={"purpose": "batch"})
        file_id = file.raise_for_status().json()["id"]
        batch = post(url, "/v1/batches", input_file_id=file_id, endpoint=_CHAT, completion_window="24h")
        while batch["status"] not in ("completed", "failed"):
            time.sleep(0.03)
            batch = HTTP.get(f"{url}/v1/batches/{batch['id']}").json()
        output = HTTP.get(f"{url}/v1/files/{batch['output_file_id']}/content").raise_for_status().content
        return [_content(json.loads(line)["response"]["body"]) for line in output.splitlines()]


class DiskWriting(Case):
    """Only the server has a disk cache. 135M fills it with about as many bytes a second as 1.7B does."""

    title, size = "Two new prompts of {:,} tokens, saved in the disk cache", 520
    pause = 0.2  # so that one server's last write isn't charged to the other
    warms_each_size = True  # the first touch of KV pages would hide the cost

    def contests(self) -> list[Contest]:
        off, self._on = self.rig.stack.enter_context(servers_off_and_on(_small_model(self), self.largest))
        self._saved: set[Path] = set()
        return [(Side("HTTP", partial(self._ask, self._on)), [Side("Shoal with it off", partial(self._ask, off))])]

    def new_input(self, size: int) -> list[list[int]]:
        self._saved = self._files()
        return new_prompts(next(self.rig.counter), size)

    def is_done(self, given: list[list[int]], result: list[int], other: Any) -> bool:
        return result == list(map(len, given)) and bool(self._files() - self._saved)

    def _files(self) -> set[Path]:
        return set(self._on.log.parent.glob("prompt-cache/*/*.kv"))

    @staticmethod
    def _ask(server: ServerProcess, prompts: list[list[int]]) -> list[int]:
        """How many of each prompt's tokens were computed."""
        usages = [reply["usage"] for reply in complete_together(server, prompts)]
        return [each["prompt_tokens"] - each["prompt_tokens_details"]["cached_tokens"] for each in usages]
