"""A loaded model, and all that a program can ask of it."""

import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

from shoal._errors import RequestError
from shoal.backends.select import Backend
from shoal.engine.hosting.loading import LoadOptions
from shoal.engine.hosting.runner import Runner
from shoal.engine.requests.options import Sampling
from shoal.engine.requests.prompts import chat_request
from shoal.engine.requests.request import Request
from shoal.engine.requests.results import Result, join
from shoal.library.stream import Stream
from shoal.models.build import Quant
from shoal.models.mixers import KvType
from shoal.text.chat.conversation import Conversation

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | Messages


class Engine:
    """A loaded model. Safe to share between threads, whose requests then share its batches.

    `model` is a Hugging Face id, `id:Q4_K_M`, a folder or a GGUF file. The options are the command line's.
    A prompt is text, a list of token ids, or a list of chat messages.
    `adapters` are LoRAs by name, and a request picks one with `adapter`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        backend: Backend = "auto",
        device: str | None = None,
        quant: Quant | None = None,
        threads: int | None = None,
        ctx_size: int | None = None,
        parallel: int = LoadOptions.parallel,
        kv_tokens: int | None = None,
        kv_type: KvType = "f16",
        drafts: bool = True,
        draft: str | os.PathLike[str] | None = None,
        chat_template: str | None = None,
        adapters: Mapping[str, str | os.PathLike[str]] | None = None,
    ) -> None:
        options = LoadOptions(
            backend=backend,
            device=device,
            quant=quant,
            threads=threads,
            ctx_size=ctx_size,
            parallel=parallel,
            kv_tokens=kv_tokens,
            kv_type=kv_type,
            drafts=drafts,
            draft=draft,
            chat_template=chat_template,
            adapters={} if adapters is None else adapters,
        )
        self._runner = Runner.local(model, options)
        weakref.finalize(self, self._runner.close, wait=False).atexit = False
        self._runner.loaded.result()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling: Sampling | None = None,
        *,
        priority: int = 0,
        adapter: str | None = None,
    ) -> list[Result]:
        """Run one prompt or many as a batch. Returns each prompt's `n` choices in turn."""
        return join(self._submit(prompts, sampling, priority, adapter, streamed=False))

    def chat(
        self, messages: Messages, sampling: Sampling | None = None, *, priority: int = 0, adapter: str | None = None
    ) -> Result:
        """The reply to a conversation."""
        if sampling and sampling.n != 1:
            raise RequestError("chat gives one reply; pass the messages to generate for n above 1", "n")
        if isinstance(messages, str) or not messages or not isinstance(messages[0], Mapping):
            raise RequestError('messages must be a list such as [{"role": "user", "content": "Hello"}]', "messages")
        return self.generate(messages, sampling, priority=priority, adapter=adapter)[0]

    def stream(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling: Sampling | None = None,
        *,
        priority: int = 0,
        adapter: str | None = None,
    ) -> Stream:
        """As `generate`, a chunk at a time. A chunk's `index` is its result's."""
        return self._submit(prompts, sampling, priority, adapter, streamed=True)

    def close(self) -> None:
        """Fail the requests that are still running, and free the model."""
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _submit(
        self, prompts: Any, sampling: Sampling | None, priority: int, adapter: str | None, *, streamed: bool
    ) -> Stream:
        self._runner.check_process()  # before tokenising, whose locks may have been held at the fork
        if not isinstance(sampling, Sampling | None):
            raise RequestError("sampling must be a shoal.Sampling, such as Sampling(max_tokens=32)", "sampling")
        if type(priority) is not int:
            raise RequestError("priority must be an integer; lower goes first", "priority")
        items = [prompts] if isinstance(prompts, str) else _as_list(prompts)
        if items and isinstance(items[0], Integral | Mapping):
            items = [items]
        base = Request([], sampling or Sampling(), streamed=streamed, priority=priority, adapter=adapter)
        singles = [self._request(prompt, base) for prompt in items]
        request = replace(
            base,
            prompts=[single.prompts[0] for single in singles],
            pictures=[single.pictures[0] for single in singles],
            starts_text=all(single.starts_text for single in singles),
        )
        return Stream(self._runner.submit(request), self._runner, self)

    def _request(self, prompt: Any, base: Request) -> Request:
        """The request for one prompt, with the settings of `base`."""
        model = self._runner.model
        if isinstance(prompt, str):
            return replace(base, prompts=[model.vocabulary.encode_within(prompt, model.ctx_size)], pictures=[()])
        items = _as_list(prompt)
        if items and isinstance(items[0], Mapping):
            return chat_request(model, Conversation(items), base)[0]
        tokens = [int(token) if isinstance(token, Integral) else token for token in items]
        return replace(base, prompts=[tokens], pictures=[()])


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, Mapping | bytes) or not hasattr(value, "__iter__"):
        raise RequestError("a prompt must be text, a list of token ids or a list of chat messages", "prompt")
    return list(value)
