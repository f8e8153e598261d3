"""A loaded model, and all that a program can ask of it."""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar, overload

from shoal._errors import RequestError, ShoalError
from shoal.backends.select import Backend
from shoal.checkpoints.blocks import Floats
from shoal.engine.hosting.loading import LoadOptions
from shoal.engine.hosting.runner import Runner
from shoal.engine.requests.decisions import decision_request, probabilities
from shoal.engine.requests.options import Sampling
from shoal.engine.requests.prompts import chat_request
from shoal.engine.requests.request import Request, sampling_constraint
from shoal.engine.requests.results import Result, join
from shoal.library import arguments
from shoal.library.replies import Decision, Parsed, Reply, to_decision, to_object, to_reply
from shoal.library.slices import in_slices
from shoal.library.stream import Stream
from shoal.models.build import Quant
from shoal.models.mixers import KvType
from shoal.text.chat.conversation import Conversation
from shoal.text.chat.questions import Messages, Question
from shoal.text.constraints.grammar import Constraint

if TYPE_CHECKING:
    from pydantic import BaseModel

Prompt = str | Sequence[int] | Messages
Tool = Callable[..., Any] | Mapping[str, Any]


class _DataFrame(Protocol):
    """pandas', which Shoal never imports."""

    @property
    def itertuples(self) -> Any: ...


Frame = TypeVar("Frame", bound=_DataFrame)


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
        self._options = LoadOptions(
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
        self._runner = Runner.local(model, self._options)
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
        self,
        messages: Messages,
        sampling: Sampling | None = None,
        *,
        tools: Sequence[Tool] = (),
        tool_choice: str = "auto",
        priority: int = 0,
        adapter: str | None = None,
    ) -> Reply:
        """The reply to a conversation.

        A tool is a function, a Pydantic class, or a dictionary in OpenAI's form. Shoal never runs one.
        `tool_choice` is "auto", "none", "required" or a tool's name.
        """
        base = self._base(sampling, priority, adapter)
        if base.sampling.n != 1:
            raise RequestError("chat gives one reply; pass the messages to generate for n above 1", "n")
        if not arguments.is_chat(messages):
            raise RequestError('messages must be a list such as [{"role": "user", "content": "Hello"}]', "messages")
        if not tools and tool_choice in ("auto", "none"):
            return to_reply(self.generate(messages, sampling, priority=priority, adapter=adapter)[0])
        from shoal.library.bodies import with_tools

        conversation = with_tools(Conversation(messages), tools, tool_choice)
        return self._replies(replace(base, constraint=sampling_constraint(base.sampling)), [conversation])[0]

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

    @overload
    def parse(  # type: ignore[overload-overlap]  # a text is an iterable of texts too
        self,
        prompts: str | Messages,
        schema: type[Parsed],
        sampling: Sampling | None = None,
        *,
        priority: int = 0,
        adapter: str | None = None,
    ) -> Parsed: ...

    @overload
    def parse(
        self,
        prompts: Iterable[str | Messages],
        schema: type[Parsed],
        sampling: Sampling | None = None,
        *,
        priority: int = 0,
        adapter: str | None = None,
    ) -> list[Parsed | ShoalError]: ...

    def parse(
        self,
        prompts: Any,
        schema: type[Parsed],
        sampling: Sampling | None = None,
        *,
        priority: int = 0,
        adapter: str | None = None,
    ) -> Any:
        """The reply as an object of the Pydantic class `schema`. Text is a user's message.

        An answer that is cut off, or that the class refuses, raises. In a list, its error takes its place.
        """
        from shoal.library.bodies import class_schema

        base, (chats, is_one) = self._base(sampling, priority, adapter), arguments.chats(prompts)
        if base.sampling.n != 1 or sampling_constraint(base.sampling):
            raise RequestError("parse gives one answer, in its schema; leave out n, json_schema, regex and grammar")
        base = replace(base, constraint=Constraint.from_schema(class_schema(schema), "schema"))
        replies = in_slices(partial(self._replies, base), [Conversation(chat) for chat in chats])
        objects = [to_object(reply, schema) for reply in replies]
        if is_one and isinstance(objects[0], ShoalError):
            raise objects[0]
        return objects[0] if is_one else objects

    @overload
    def choose(  # type: ignore[overload-overlap]
        self, prompts: str | Messages, choices: Sequence[str], *, priority: int = 0, adapter: str | None = None
    ) -> Decision: ...

    @overload
    def choose(
        self,
        prompts: Iterable[str | Messages],
        choices: Sequence[str],
        *,
        priority: int = 0,
        adapter: str | None = None,
    ) -> list[Decision]: ...

    def choose(self, prompts: Any, choices: Sequence[str], *, priority: int = 0, adapter: str | None = None) -> Any:
        """Show the model the choices, and score each one as its whole reply. Text is a user's message."""
        run, (chats, is_one) = self._runs(priority, adapter), arguments.chats(prompts)
        question = Question(arguments.texts(choices, "choices"))

        def decide(some: list[Messages]) -> list[Decision]:
            results = run(decision_request(self._runner.model, ((chat, question) for chat in some)))
            return [to_decision(question.labels, probabilities(result)) for result in results]

        decisions = in_slices(decide, chats)
        return decisions[0] if is_one else decisions

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        input_type: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
        priority: int = 0,
        adapter: str | None = None,
    ) -> Floats:
        """A float32 row for each text, or one vector for one text. `input_type` is "query" or "document"."""
        from shoal.library.retrieval import embed

        run, is_one = self._runs(priority, adapter), isinstance(texts, str)
        items = arguments.texts([texts] if is_one else texts, "texts")
        fields = {"input_type": input_type, "prompt_name": prompt_name, "dimensions": dimensions, "truncate": truncate}
        vectors = embed(self._runner.model, run, items, **fields)
        return vectors.reshape(-1) if is_one else vectors

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        top_n: int | None = None,
        instruction: str | None = None,
        priority: int = 0,
        adapter: str | None = None,
    ) -> list[tuple[int, float]]:
        """Each document's index and relevance, best first."""
        from shoal.library.retrieval import rerank

        run, items = self._runs(priority, adapter), arguments.texts(documents, "documents")
        return rerank(self._runner.model, run, items, query=query, top_n=top_n, instruction=instruction)

    @overload
    def batch(
        self,
        rows: Frame,
        output: str | os.PathLike[str],
        *,
        template: str | None = None,
        system: str | None = None,
        sampling: Sampling | None = None,
        schema: "type[BaseModel] | None" = None,
        choices: Sequence[str] = (),
        image_column: str | None = None,
        limit: int | None = None,
        restart: bool = False,
        retry_failed: bool = False,
        adapter: str | None = None,
        progress: bool = True,
    ) -> Frame: ...

    @overload
    def batch(
        self,
        rows: Iterable[Any],
        output: str | os.PathLike[str],
        *,
        template: str | None = None,
        system: str | None = None,
        sampling: Sampling | None = None,
        schema: "type[BaseModel] | None" = None,
        choices: Sequence[str] = (),
        image_column: str | None = None,
        limit: int | None = None,
        restart: bool = False,
        retry_failed: bool = False,
        adapter: str | None = None,
        progress: bool = True,
    ) -> list[dict[str, Any]]: ...

    def batch(
        self,
        rows: Any,
        output: str | os.PathLike[str],
        *,
        template: str | None = None,
        system: str | None = None,
        sampling: Sampling | None = None,
        schema: "type[BaseModel] | None" = None,
        choices: Sequence[str] = (),
        image_column: str | None = None,
        limit: int | None = None,
        restart: bool = False,
        retry_failed: bool = False,
        adapter: str | None = None,
        progress: bool = True,
    ) -> Any:
        """`shoal batch` over strings, dictionaries or a DataFrame. The same call resumes after any interruption.

        Writes `output`, and gives back the rows with its columns added. A row that failed has its cause in `error`.
        """
        from shoal.jobs.file_job import open_job
        from shoal.jobs.formats.inputs import ReadOptions
        from shoal.jobs.formats.memory import MemoryRows
        from shoal.library import job

        self._runner.check_open()
        for name, text in {"template": template, "system": system, "image_column": image_column}.items():
            if not isinstance(text, str | None):
                raise RequestError(f"{name} must be text", name)
        if limit is not None and (type(limit) is not int or limit < 1):
            raise RequestError("limit must be an integer of 1 or more", "limit")
        sampling, choices = self._base(sampling, 0, adapter).sampling, arguments.texts(choices, "choices")
        rows = list(rows) if isinstance(rows, Iterator) else rows  # they are read twice
        settings, source = job.job_settings(system, sampling, schema, choices), MemoryRows(rows)
        with open_job(
            source,
            Path(output).expanduser(),
            template,
            settings,
            reading=ReadOptions(image_column=image_column),
            restart=restart,
            retry_failed=retry_failed,
        ) as opened:
            job.run(opened, self._runner, self._options, adapter, limit, progress=progress)
            return job.answered_rows(opened, rows, limit)

    def close(self) -> None:
        """Fail the requests that are still running, and free the model."""
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _base(self, sampling: Sampling | None, priority: int, adapter: str | None) -> Request:
        """A request's settings, with no prompts yet."""
        self._runner.check_process()  # before tokenising, whose locks may have been held at the fork
        if not isinstance(sampling, Sampling | None):
            raise RequestError("sampling must be a shoal.Sampling, such as Sampling(max_tokens=32)", "sampling")
        if type(priority) is not int:
            raise RequestError("priority must be an integer; lower goes first", "priority")
        return Request([], sampling or Sampling(), streamed=False, priority=priority, adapter=adapter)

    def _start(self, request: Request) -> Stream:
        return Stream(self._runner.submit(request), self._runner, self)

    def _runs(self, priority: int, adapter: str | None) -> Callable[[Request], list[Result]]:
        """A function that runs a request to its end, with these settings."""
        self._base(None, priority, adapter)
        return lambda request: join(self._start(replace(request, priority=priority, adapter=adapter)))

    def _replies(self, base: Request, conversations: list[Conversation]) -> list[Reply]:
        """Each is a request of its own, since a reply's grammar and format depend on its conversation."""
        requests = [chat_request(self._runner.model, conversation, base) for conversation in conversations]
        with ExitStack() as running:
            streams = [(running.enter_context(closing(self._start(request))), format) for request, format in requests]
            return [to_reply(join(stream)[0], format) for stream, format in streams]

    def _submit(
        self, prompts: Any, sampling: Sampling | None, priority: int, adapter: str | None, *, streamed: bool
    ) -> Stream:
        base = replace(self._base(sampling, priority, adapter), streamed=streamed)
        items = [prompts] if isinstance(prompts, str) else arguments.as_list(prompts)
        if items and isinstance(items[0], Integral | Mapping):
            items = [items]
        singles = [self._request(prompt, base) for prompt in items]
        request = replace(
            base,
            prompts=[single.prompts[0] for single in singles],
            pictures=[single.pictures[0] for single in singles],
            starts_text=all(single.starts_text for single in singles),
        )
        return self._start(request)

    def _request(self, prompt: Any, base: Request) -> Request:
        """The request for one prompt, with the settings of `base`."""
        model = self._runner.model
        if isinstance(prompt, str):
            return replace(base, prompts=[model.vocabulary.encode_within(prompt, model.ctx_size)], pictures=[()])
        items = arguments.as_list(prompt)
        if items and isinstance(items[0], Mapping):
            return chat_request(model, Conversation(items), base)[0]
        tokens = [int(token) if isinstance(token, Integral) else token for token in items]
        return replace(base, prompts=[tokens], pictures=[()])
