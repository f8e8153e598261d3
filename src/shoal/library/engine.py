"""A loaded model, and all that a program can ask of it."""

import inspect
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypedDict, TypeVar, Unpack, overload

from pydantic import BaseModel, Field

from shoal._errors import RequestError, ShoalError
from shoal.checkpoints.blocks import Floats
from shoal.engine.prompts import chat_request, decision_request, probabilities
from shoal.engine.request import GenerateRequest, Request, sampling_constraint
from shoal.engine.results import Result, join
from shoal.engine.runner import Runner
from shoal.library import arguments
from shoal.library.replies import Decision, Parsed, Reply, Stream, to_decision, to_object, to_reply
from shoal.options import LoadOptions, ModelOptions, Sampling
from shoal.text.chat.conversation import Conversation
from shoal.text.chat.questions import Messages, Question
from shoal.text.constraints.constraint import Constraint

Prompt = str | Sequence[int] | Messages
Tool = Callable[..., Any] | Mapping[str, Any]


class _DataFrame(Protocol):
    """A DataFrame of pandas, which Shoal never imports."""

    @property
    def itertuples(self) -> Any: ...


Frame = TypeVar("Frame", bound=_DataFrame)
Arguments = ParamSpec("Arguments")


class _JobKeywords(TypedDict, total=False):
    """The `JobOptions` that `Engine.batch` takes as keywords, for type checkers."""

    template: str | None
    system: str | None
    choices: Sequence[str]
    image_column: str | None
    sheet: str | None
    header_row: int | None
    separator: str | None
    encoding: str | None
    limit: int | None
    restart: bool
    retry_failed: bool


class _EngineArguments(ModelOptions):
    model: str | os.PathLike[str] = Field(kw_only=False)


def _with_signature_of(
    schema: Callable[Arguments, Any],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, Arguments], None]]:
    """Show a schema's fields as a constructor's keywords, to type checkers and to `help`."""

    def decorate(init: Any) -> Any:
        keywords = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.annotation)
            for name, field in ModelOptions.model_fields.items()
        ]
        signature = inspect.signature(init)
        init.__signature__ = signature.replace(parameters=[*list(signature.parameters.values())[:-1], *keywords])
        return init

    return decorate


class Engine:
    """A loaded model. Safe to share between threads, whose requests then share its batches.

    `model` is a Hugging Face id, `id:Q4_K_M`, a folder or a GGUF file. The options are the command line's.
    A prompt is text, a list of token ids, or a list of chat messages.
    `adapters` are LoRAs by name, and a request picks one with `adapter`.
    """

    @_with_signature_of(_EngineArguments)
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._options = LoadOptions.taken_from(ModelOptions(**options))
        self._runner = Runner.local(model, self._options)
        weakref.finalize(self, self._runner.close, wait=False).atexit = False
        self._runner.loaded.result()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling: Sampling | None = None,
        *,
        prediction: str = "",
        priority: int = 0,
        adapter: str | None = None,
    ) -> list[Result]:
        """Run one prompt or many as a batch. Returns each prompt's `n` choices in turn.

        `prediction` is text that the answer should be much like. It can make the answer faster, and never changes it.
        """
        return join(self._submit(prompts, self._base(sampling, priority, adapter, prediction)))

    def chat(
        self,
        messages: Messages,
        sampling: Sampling | None = None,
        *,
        tools: Sequence[Tool] = (),
        tool_choice: str = "auto",
        prediction: str = "",
        priority: int = 0,
        adapter: str | None = None,
    ) -> Reply:
        """The reply to a conversation, with its reasoning and its tool calls apart from its text.

        A tool is a function, a Pydantic class, or a dictionary in OpenAI's form. Shoal never runs one.
        `tool_choice` is "auto", "none", "required" or a tool's name.
        """
        base = self._base(sampling, priority, adapter, prediction)
        if base.sampling.n != 1:
            raise RequestError("chat gives one reply; pass the messages to generate for n above 1", "n")
        if not arguments.is_chat(messages):
            raise RequestError('messages must be a list such as [{"role": "user", "content": "Hello"}]', "messages")
        conversation = arguments.with_tools(Conversation(messages), tools or (), tool_choice)
        return self._replies(replace(base, constraint=sampling_constraint(base.sampling)), [conversation])[0]

    def stream(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling: Sampling | None = None,
        *,
        prediction: str = "",
        priority: int = 0,
        adapter: str | None = None,
    ) -> Stream:
        """As `generate`, a chunk at a time. A chunk's `index` is its result's."""
        return self._submit(prompts, replace(self._base(sampling, priority, adapter, prediction), streamed=True))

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
        base, (chats, is_one) = self._base(sampling, priority, adapter), arguments.chats(prompts)
        if base.sampling.n != 1 or sampling_constraint(base.sampling):
            raise RequestError("parse gives one answer, in its schema; leave out n, json_schema, regex and grammar")
        base = replace(base, constraint=Constraint.from_schema(arguments.class_schema(schema), "schema"))
        replies = arguments.in_slices(partial(self._replies, base), [Conversation(chat) for chat in chats])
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

        decisions = arguments.in_slices(decide, chats)
        return decisions[0] if is_one else decisions

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        input_type: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool | None = None,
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
        sampling: Sampling | None = None,
        schema: type[BaseModel] | None = None,
        adapter: str | None = None,
        progress: bool = True,
        **options: Unpack[_JobKeywords],
    ) -> Frame: ...

    @overload
    def batch(
        self,
        rows: Iterable[Any] | os.PathLike[str],
        output: str | os.PathLike[str],
        *,
        sampling: Sampling | None = None,
        schema: type[BaseModel] | None = None,
        adapter: str | None = None,
        progress: bool = True,
        **options: Unpack[_JobKeywords],
    ) -> list[dict[str, Any]]: ...

    def batch(
        self,
        rows: Any,
        output: str | os.PathLike[str],
        *,
        sampling: Sampling | None = None,
        schema: type[BaseModel] | None = None,
        adapter: str | None = None,
        progress: bool = True,
        **options: Unpack[_JobKeywords],
    ) -> Any:
        """`shoal batch` over a file, strings, dictionaries or a DataFrame. The same call resumes it if it stops.

        Writes `output`, and returns the rows with its columns added. A row that failed has its cause in `error`.
        """
        from shoal.library.job import answer_rows, job_options

        self._runner.check_open()
        checked = job_options(self._base(sampling, 0, adapter).sampling, schema, options)
        path = Path(output).expanduser()
        return answer_rows(self._runner, self._options, adapter, rows, path, checked, progress=progress)

    def close(self) -> None:
        """Fail the requests that are still running, and free the model."""
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _base(
        self, sampling: Sampling | None, priority: int, adapter: str | None, prediction: str = ""
    ) -> GenerateRequest:
        """A request's settings, with no prompts yet."""
        self._runner.check_process()  # before tokenising, whose locks may have been held at the fork
        if not isinstance(sampling, Sampling | None):
            raise RequestError("sampling must be a shoal.Sampling, such as Sampling(max_tokens=32)", "sampling")
        if type(priority) is not int:
            raise RequestError("priority must be an integer; lower goes first", "priority")
        return GenerateRequest(
            [], sampling or Sampling(), streamed=False, priority=priority, adapter=adapter, prediction=prediction
        )

    def _start(self, request: Request) -> Stream:
        return Stream(self._runner.submit(request), self._runner, self)

    def _runs(self, priority: int, adapter: str | None) -> Callable[[Request], list[Result]]:
        """A function that runs a request to its end, with these settings."""
        self._base(None, priority, adapter)
        return lambda request: join(self._start(replace(request, priority=priority, adapter=adapter)))

    def _replies(self, base: GenerateRequest, conversations: list[Conversation]) -> list[Reply]:
        """Each conversation is a request of its own, since a reply's grammar and format depend on its conversation."""
        requests = [chat_request(self._runner.model, conversation, base) for conversation in conversations]
        with ExitStack() as running:
            streams = [running.enter_context(closing(self._start(request))) for request in requests]
            return [to_reply(join(stream)[0], each.reply) for stream, each in zip(streams, requests, strict=True)]

    def _submit(self, prompts: Any, base: GenerateRequest) -> Stream:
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

    def _request(self, prompt: Any, base: GenerateRequest) -> GenerateRequest:
        """The request for one prompt, with the settings of `base`."""
        model = self._runner.model
        if isinstance(prompt, str):
            return replace(base, prompts=[model.vocabulary.encode_prompt(prompt, model.ctx_size)], pictures=[()])
        items = arguments.as_list(prompt)
        if items and isinstance(items[0], Mapping):
            return chat_request(model, Conversation(items), base)
        tokens = [int(token) if isinstance(token, Integral) else token for token in items]
        return replace(base, prompts=[tokens], pictures=[()])
