"""The cases whose work is in reading the input: documents to rerank, a picture, and text to tokenise."""

import itertools
import json
import sysconfig
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from PIL import Image

from benchmarks.support.files import gguf_file
from benchmarks.support.shapes import LLAMA3_TOKENIZER
from benchmarks.waits.sampling import SLIVER
from benchmarks.waits.sides import Case, Contest, Side, post
from benchmarks.whole_jobs import passages
from shoal import Sampling, Tokenizer
from shoal.checkpoints.locate import locate
from tests.support.models import SMOLVLM
from tests.support.pictures import as_base64, question

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


class Reranking(Case):
    title, size = "Reranking {} passages of 30 to 90 words", 20

    def contests(self) -> list[Contest]:
        folder, engine = locate(RERANKER), self.rig.engine(RERANKER)
        flags = "-m", self.rig.converted(folder, "ms-marco-MiniLM-F16"), "--rerank", "-np", 8, "-c", 8 * 256
        # llama.cpp's converter drops this model's pooler, so its scores are others, for all but the same work.
        servers, _ = self.peer_servers(
            lambda url, given: [None] * len(self._ask(url, given)), *flags, "-ub", 1024, only_llama=True
        )
        library = self.rig.library("sentence-transformers", "rerank", folder)
        return [
            (Side("HTTP", partial(self._ask, self.rig.server(RERANKER))), servers),
            (Side("Python", lambda given: [score for _, score in sorted(engine.rerank(*given))]), [library]),
        ]

    def new_input(self, size: int) -> tuple[str, list[str]]:
        """The query comes first in each pair, so a new one makes every pair new."""
        chosen, lengths = self.random.choices(list(passages(90)), k=size), itertools.cycle([30, 90, 50, 70])
        return " ".join(chosen[0].split()[5:13]), [" ".join(each.split()[: next(lengths)]) for each in chosen]

    def is_done(self, given: Any, result: list[float | None], other: list[float | None]) -> bool:
        is_close = all(a is None or b is None or abs(a - b) < 0.05 for a, b in zip(result, other, strict=False))
        return len(result) == len(given[1]) and is_close

    @staticmethod
    def _ask(url: str, given: tuple[str, list[str]]) -> list[float]:
        results = post(url, "/v1/rerank", query=given[0], documents=given[1])["results"]
        return [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]


class PictureReading(Case):
    """SmolVLM is set to see three tiles, the fewest that llama.cpp cuts alike. Its usual 13 would hide the decoding."""

    title, size, repeats = "The first token about a JPEG of {:,} pixels", 1_280_000, 1 / 3

    def contests(self) -> list[Contest]:
        rig, folder, first = self.rig, self._with_three_tiles(), Sampling(max_tokens=1, temperature=0)
        model = rig.converted(folder, "three-tiles/SmolVLM-256M-Q8_0")
        tower = rig.converted(folder, "three-tiles/mmproj-SmolVLM-256M-F16", "--mmproj")
        flags = "-m", model, "--mmproj", tower, "-np", 1, "-c", 1024
        servers, cold = self.peer_servers(self._ask, *flags, only_llama=True)
        engine = rig.engine(folder)

        def call(given: tuple[Path, str]) -> tuple[str, int]:
            reply = engine.chat(self._messages(given), first)
            return reply.text, reply.usage.prompt_tokens

        def run(given: tuple[Path, str]) -> tuple[str, None]:
            return rig.command("run", folder, given[1], "--image", given[0], "--max-tokens", 1, "--top-k", 1), None

        return [
            (Side("HTTP", partial(self._ask, rig.server(folder))), servers),
            (Side("Python", call), [rig.library("transformers", "picture", folder)]),
            (Side("`shoal run`", run, is_cold=True), [cold]),
        ]

    def new_input(self, size: int) -> tuple[Path, str]:
        """Red, with blotches and grain, so that it compresses as a photograph does."""
        rng, side = np.random.default_rng(self.random.getrandbits(32)), round((size / 2) ** 0.5)
        blotches = Image.fromarray(rng.integers((200, 0, 0), (240, 30, 30), (20, 40, 3), np.uint8))
        pixels = np.asarray(blotches.resize((2 * side, side))) + rng.integers(0, 12, (side, 2 * side, 1), "u1")
        Image.fromarray(pixels).save(path := self.rig.new_path(".jpg"), quality=90)
        return path, "What colour is this? Answer in one word."

    def is_done(self, given: Any, result: tuple[str, int | None], other: Any) -> bool:
        """A tile is 64 tokens."""
        return result[0].strip().lower() == "red" and (result[1] is None or 3 * 64 < result[1] < 4 * 64)

    def _with_three_tiles(self) -> Path:
        (folder := self.rig.new_path("-SmolVLM")).mkdir()
        for file in locate(SMOLVLM).iterdir():
            if file.name == "preprocessor_config.json":
                (folder / file.name).write_text(
                    json.dumps(json.loads(file.read_text()) | {"size": {"longest_edge": 1024}})
                )
            else:
                (folder / file.name).symlink_to(file)
        return folder

    @staticmethod
    def _messages(given: tuple[Path, str]) -> list[dict[str, Any]]:
        return question(given[1], f"data:image/jpeg;base64,{as_base64(given[0].read_bytes())}")

    def _ask(self, url: str, given: tuple[Path, str]) -> tuple[str, int]:
        reply = post(url, "/v1/chat/completions", messages=self._messages(given), max_tokens=1, temperature=0)
        return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]


class Tokenising(Case):
    """Llama 3's vocabulary, on the source of Python's library."""

    title, size, repeats = "Tokenising {:,} characters", 20_000, 3

    def contests(self) -> list[Contest]:
        path = gguf_file(SLIVER).resolve()
        # ik_llama.cpp splits some of this text wrongly.
        servers, _ = self.peer_servers(self._ask, "-m", path, "-c", 256, only_llama=True, is_tuned=False)
        ours = Tokenizer.load(path)
        theirs = tokenizers.Tokenizer.from_file(str(locate(LLAMA3_TOKENIZER, weights=False) / "tokenizer.json"))
        encode = theirs.compile().encode_batch if hasattr(theirs, "compile") else theirs.encode_batch_fast
        library = Side("tokenizers", lambda text: encode([text], add_special_tokens=False)[0].ids)
        return [
            (Side("HTTP", partial(self._ask, self.rig.server(path))), servers),
            (Side("Python", partial(ours.encode, add_special=False)), [library]),
        ]

    @cached_property
    def _source(self) -> str:
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        return "".join(file.read_text(encoding="utf-8") for file in files)

    def new_input(self, size: int) -> str:
        start = self.random.randrange(len(self._source) - size)
        return self._source[start : start + size]

    def is_done(self, given: str, result: list[int], other: list[int]) -> bool:
        return result == other and len(result) > len(given) // 10

    @staticmethod
    def _ask(url: str, text: str) -> list[int]:
        return post(url, "/tokenize", content=text, add_special=False)["tokens"]
