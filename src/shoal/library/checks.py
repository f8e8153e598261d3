"""Short trials that a wrongly loaded model fails. docs/models.md says what each one catches."""

import base64
import io
import math
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from statistics import fmean
from typing import Any

import numpy as np

from shoal._errors import ContextError, RequestError
from shoal.engine.preview import abilities_of
from shoal.engine.prompts import chat_request
from shoal.engine.request import GenerateRequest
from shoal.engine.results import Result, join
from shoal.library import arguments
from shoal.library.engine import Engine
from shoal.library.replies import Reply, to_reply
from shoal.options.sampling import Sampling
from shoal.text.chat.conversation import Conversation

# Each limit lies between what real models of 135M parameters give and what they give with a fault put in.
_MOST_BITS = 1.25  # for each character of the passage: 0.6 to 0.9 when right, and from 1.5 with Q's rows out of order
_MOST_COPY_LOSS = 1.0  # nats for each token: under 0.2 when right, and from 3 with the wrong base of RoPE
_MOST_START_LOSS = 1.0  # nats for each token, over what the same text costs with or without BOS
_FILLER_TOKENS, _REPLY_TOKENS, _REASONING_TOKENS = 2600, 128, 768

_PASSAGE = files(__package__).joinpath("check_passage.txt").read_text(encoding="utf-8").strip()
_SENTENCES = re.split(r"(?<=\.)\s+", _PASSAGE)
_QUERY = "How do people get to the island?"
_ANSWER, _UNRELATED = "People get to the island by ferry.", "Bake the cake for an hour at a low heat."


@dataclass(frozen=True)
class Finding:
    passed: bool | None  # None if the trial doesn't apply
    detail: str


def get_weather(city: str) -> None:
    """Get the current weather in a city."""


class ModelCheck:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._model = engine, engine._runner.model
        self._vocabulary = self._model.vocabulary
        self._start = self._vocabulary.surrounding_tokens[0]
        self.abilities = abilities_of(self._model.card.spec, self._vocabulary, None)

    def findings(self) -> Iterator[tuple[str, Finding]]:
        """The name and the finding of each trial that suits the model, as it ends."""
        trials: list[tuple[str, str, Callable[[], Finding]]] = [
            ("passage", "completion", self._passage),
            ("start token", "completion", self._start_token),
            ("chat", "chat", self._chat),
            ("tool call", "tools", self._tool_call),
            ("distant fact", "completion", self._distant_fact),
            ("picture", "pictures", self._picture),
            ("same bits", "completion", self._same_logprobs),
            ("meaning", "embeddings", self._meaning),
            ("ranking", "reranking", self._ranking),
            ("same bits", "embeddings", self._same_embeddings),
        ]
        for name, ability, trial in trials:
            try:
                if ability in self.abilities:
                    yield name, trial()
            except ContextError:
                yield name, Finding(None, f"a context of {self._model.ctx_size:,} tokens is too short for it")
            except RequestError as error:
                yield name, Finding(False, str(error))

    def _passage(self) -> Finding:
        """A model that was trained hard on chats may predict plain text badly, so the passage is also its reply."""
        tokens, openings = self._encode(_PASSAGE), [self._start]
        if "chat" in self.abilities:
            openings.append(self._chat_prompt("Write four paragraphs about life on a small island."))
        loss = min(self._losses([(opening, tokens) for opening in openings]))
        bits = loss * len(tokens) / len(_PASSAGE) / math.log(2)
        detail = f"perplexity {math.exp(min(loss, 50)):,.1f}, or {bits:.2f} bits a character; the limit is {_MOST_BITS}"
        return Finding(bits < _MOST_BITS, detail)

    def _start_token(self) -> Finding:
        vocabulary, bos = self._vocabulary, self._vocabulary.bos
        names = " ".join(map(vocabulary.stored_name, self._start)) or "no BOS"
        if not set(self._start) <= vocabulary.hidden:
            return Finding(False, f"text starts with {names!r}, which is not a special token")
        if "chat" in self.abilities and self._chat_prompt("Hello")[:2] == [bos, bos]:
            return Finding(False, "a chat starts with BOS twice")
        if bos is None:
            return Finding(True, f"text starts with {names}")
        texts = [self._encode(sentence) for sentence in _SENTENCES[:8]]
        own, other = (
            fmean(self._losses([([*start, text[0]], text[1:]) for text in texts]))
            for start in (self._start, [] if self._start else [bos])
        )
        detail = (
            f"text starts with {names}: a loss of {own:.2f}, and {other:.2f} {'without' if self._start else 'with'} it"
        )
        return Finding(own < other + _MOST_START_LOSS, detail)

    def _chat(self) -> Finding:
        reply = self._reply("What is the capital of France?")
        ending = "ended by itself" if reply.finish_reason == "stop" else "did not end"
        detail = f"{ending} after {len(reply.tokens)} tokens: {_quoted(reply.text)}"
        return Finding(reply.finish_reason == "stop" and "Paris" in reply.text, detail)

    def _tool_call(self) -> Finding:
        reply = self._reply("What is the weather in Paris now? Use the tool.", tools=[get_weather])
        if not reply.tool_calls:
            return Finding(False, f"made no call: {_quoted(reply.text)}")
        call = reply.tool_calls[0]
        return Finding("Paris" in str(call.arguments.get("city")), f"{call.name} with {call.arguments!r:.80}")

    def _distant_fact(self) -> Finding:
        """A list of words is easy to repeat for a model that can see it, and otherwise impossible."""
        model, rng = self._model, random.Random(0)
        words = self._encode(" " + " ".join(rng.sample(sorted(set(re.findall("[a-z]{4,}", _PASSAGE))), 40)))
        wanted = (
            max(_FILLER_TOKENS, model.window + 100)
            if model.sees_past_window
            else min(_FILLER_TOKENS, model.window // 2)
        )
        count = max(0, min(wanted, model.ctx_size - 2 * len(words) - 32))
        filler = self._encode("\n\n" + " ".join(rng.choices(_SENTENCES, k=count // 8)))[:count]
        context = [*self._start, *self._encode("Words:"), *words, *filler, *self._encode("\nWords:"), *words[:3]]
        (loss,) = self._losses([(context, words[3:])])
        beyond = f", beyond its window of {model.window:,}" if 0 < model.window < count else ""
        detail = f"a loss of {loss:.2f} on words from {count:,} tokens back{beyond}; the limit is {_MOST_COPY_LOSS}"
        return Finding(loss < _MOST_COPY_LOSS, detail)

    def _picture(self) -> Finding:
        from PIL import Image, ImageDraw

        image, file = Image.new("RGB", (224, 224), "white"), io.BytesIO()
        ImageDraw.Draw(image).ellipse((32, 32, 192, 192), "green")
        image.save(file, "PNG")
        source = {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}", "detail": "low"}
        reply = self._reply(
            [{"type": "image_url", "image_url": source}, {"type": "text", "text": "What colour is the circle?"}]
        )
        return Finding("green" in reply.text.lower(), f"of a green circle: {_quoted(reply.text)}")

    def _same_logprobs(self) -> Finding:
        prompts = [[*self._start, *self._encode(sentence)] for sentence in _SENTENCES[:6]]
        sampling = Sampling(max_tokens=8, temperature=0, logprobs=True, ignore_eos=True)
        alone, together = (
            [each.logprob for each in self._run(GenerateRequest(some, sampling))[-1].logprobs]
            for some in (prompts[-1:], prompts)
        )
        return self._compared(alone, together, len(prompts))

    def _meaning(self) -> Finding:
        query = self._engine.embed(_QUERY, input_type="query")
        documents = self._engine.embed([_ANSWER, _UNRELATED], input_type="document")
        near, far = (documents @ query / np.linalg.norm(documents, axis=1) / np.linalg.norm(query)).tolist()
        return Finding(
            near > far + 0.05, f"a question's cosine is {near:.2f} with its answer, and {far:.2f} with another text"
        )

    def _ranking(self) -> Finding:
        scores = dict(self._engine.rerank(_QUERY, [_ANSWER, _UNRELATED]))
        detail = f"a question's answer scores {scores[0]:.3f}, and another text {scores[1]:.3f}"
        return Finding(scores[0] > scores[1] + 0.05, detail)

    def _same_embeddings(self) -> Finding:
        alone, together = (self._engine.embed(some)[-1].tolist() for some in (_SENTENCES[5:6], _SENTENCES[:6]))
        return self._compared(alone, together, 6)

    def _compared(self, alone: Sequence[float], together: Sequence[float], count: int) -> Finding:
        if alone == together:
            return Finding(True, f"alone and in a batch of {count}")
        detail = f"they differ by up to {np.abs(np.subtract(alone, together)).max():.1e} in a batch of {count}"
        return (
            Finding(False, detail)
            if self._model.has_same_bits
            else Finding(None, f"{detail}, which this back end allows")
        )

    def _encode(self, text: str) -> list[int]:
        return self._vocabulary.encode(text, add_special=False)

    def _run(self, request: GenerateRequest) -> list[Result]:
        return join(self._engine._start(replace(request, streamed=False, uses_cache=False)))

    def _losses(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[float]:
        """For each context and text, the text's mean loss in nats. With no context, its first token has none."""
        request = GenerateRequest(
            [context + text for context, text in pairs], Sampling(max_tokens=0, prompt_logprobs=True)
        )
        results = zip(self._run(request), pairs, strict=True)
        return [-fmean(each.logprob for each in result.prompt_logprobs[-len(text) :]) for result, (_, text) in results]

    def _chat_request(self, content: Any, tools: Sequence[Any] = ()) -> GenerateRequest:
        conversation = arguments.with_tools(
            Conversation([{"role": "user", "content": content}], think=False), tools, "auto"
        )
        most = _REASONING_TOKENS if "reasoning" in self.abilities else _REPLY_TOKENS  # some can't turn reasoning off
        return chat_request(self._model, conversation, GenerateRequest([], Sampling(max_tokens=most, temperature=0)))

    def _chat_prompt(self, content: str) -> list[int]:
        return list(self._chat_request(content).prompts[0])

    def _reply(self, content: Any, tools: Sequence[Any] = ()) -> Reply:
        request = self._chat_request(content, tools)
        return to_reply(self._run(request)[0], request.reply)


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 70 else f"{text[:67]}...")
