"""The cases whose work is on rows of logits. Their model has Llama 3's 128,256 tokens, and two narrow random layers."""

import string
from abc import abstractmethod
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.support.files import gguf_file
from benchmarks.waits.sides import Case, Contest, Side, batch_lines, in_parallel, post
from benchmarks.whole_jobs import passages
from shoal import Sampling

SLIVER = "Llama-3.2-sliver-Q4_0"


class _Asked(NamedTuple):
    prompts: list[str]
    settings: dict[str, Any]  # `Sampling`'s keywords


class _Written(NamedTuple):
    text: str
    alternatives: list[int]  # how many each token has


class _Completions(Case):
    """Greedy completions of a few short prompts at once. A result is a `_Written` for each."""

    requests = 4
    command = "`shoal batch`"

    @abstractmethod
    def settings(self, size: int) -> dict[str, Any]: ...

    def new_input(self, size: int) -> _Asked:
        return _Asked(self.random.sample(list(passages(8)), self.requests), {"temperature": 0} | self.settings(size))

    def contests(self) -> list[Contest]:
        path = gguf_file(SLIVER).resolve()
        self._context = 256 + self.settings(self.largest)["max_tokens"]
        flags = "-m", path, "-np", self.requests, "-c", self.requests * self._context
        (servers, cold), engine = self.peer_servers(self._ask, *flags), self.rig.engine(path)

        def call(given: _Asked) -> list[_Written]:
            results = engine.generate(given.prompts, Sampling(**given.settings))
            return [_Written(each.text, [len(token.top) for token in each.logprobs]) for each in results]

        return [
            (Side("HTTP", partial(self._ask, self.rig.server(path))), servers),
            (Side("Python", call), servers),
            (Side(self.command, partial(self.run, path), is_cold=True), [cold]),
        ]

    def run(self, path: Path, given: _Asked) -> list[_Written]:
        lines = batch_lines("/v1/completions", [{"prompt": each} | given.settings for each in given.prompts])
        choices = [row["response"]["body"]["choices"][0] for row in self.rig.batch(path, lines)]
        return [
            _Written(each["text"], list(map(len, (each["logprobs"] or {}).get("top_logprobs", ())))) for each in choices
        ]

    def _ask(self, url: str, given: _Asked) -> list[_Written]:
        """Through llama.cpp's own route, which every server has."""
        names = {"max_tokens": "n_predict", "logprobs": "n_probs", "repetition_penalty": "repeat_penalty"}
        body = {names.get(name, name): value for name, value in given.settings.items()}
        body |= {"repeat_last_n": self._context} if "repeat_penalty" in body else {}

        def complete(prompt: str) -> _Written:
            reply = post(url, "/completion", prompt=prompt, **body)
            tokens = reply.get("completion_probabilities", ())
            return _Written(reply["content"], [len(each.get("top_logprobs") or each["probs"]) for each in tokens])

        return in_parallel(complete, given.prompts, self.requests)


class NewGrammar(_Completions):
    title, size, requests, repeats = "The first token under a new schema of {} fields", 10, 1, 3

    def settings(self, size: int) -> dict[str, Any]:
        def word() -> str:
            return "".join(self.random.choices(string.ascii_lowercase, k=9))

        def field(index: int) -> dict[str, Any]:
            if index % 5 == 0:
                return {"enum": [word() for _ in range(8)]}
            others = [{"type": kind} for kind in ("string", "integer", "boolean")]
            return [*others, {"type": "array", "items": {"type": "string"}}][index % 5 - 1]

        fields = {word(): field(index) for index in range(size)}
        schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
        return {"max_tokens": 1, "json_schema": schema}

    def is_done(self, given: _Asked, result: list[_Written], other: Any) -> bool:
        return result[0].text.startswith("{")


class TopLogprobs(_Completions):
    title, size = "Four answers of {} tokens, with the 20 likeliest for each", 16

    def settings(self, size: int) -> dict[str, Any]:
        return {"max_tokens": size, "ignore_eos": True, "logprobs": 20}

    def is_done(self, given: _Asked, result: list[_Written], other: Any) -> bool:
        """In /v1/completions, tokens with one name count as one."""
        wanted = self.requests * given.settings["max_tokens"] * given.settings["logprobs"]
        return sum(sum(each.alternatives) for each in result) > 0.9 * wanted


class PenalisedText(_Completions):
    title, size, command = "Four answers of {} tokens, with three penalties", 40, "`shoal run`"

    def settings(self, size: int) -> dict[str, Any]:
        penalties = {"repetition_penalty": 1.3, "presence_penalty": 1.5, "frequency_penalty": 0.5}
        return {"max_tokens": size, "ignore_eos": True} | penalties

    def run(self, path: Path, given: _Asked) -> list[_Written]:
        settings = given.settings.items()
        flags = [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in settings]
        return [_Written(self.rig.command("run", path, "--raw", *flags, *(f" {each}" for each in given.prompts)), [])]

    def is_done(self, given: _Asked, result: list[_Written], other: Any) -> bool:
        """Without the penalties, this model repeats a few tokens. About half of the tokens start a word."""
        words = sum(len(set(each.text.split())) for each in result)
        return words > 0.3 * self.requests * given.settings["max_tokens"]
