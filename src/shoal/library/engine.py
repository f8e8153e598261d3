"""A loaded model, and all that a program can ask of it."""

import inspect
import os
import weakref
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from numbers import Integral
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypedDict, TypeVar, Unpack, overload

from pydantic import BaseModel, Field

from shoal._errors import RequestError, ShoalError
from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.given import Weights
from shoal.checkpoints.lora import locate_lora
from shoal.engine.prompts import (
    as_one_request,
    chat_request,
    decision_request,
    probabilities,
    prompt_request,
    with_chat_options,
)
from shoal.engine.request import MAX_SEQUENCES, GenerateRequest, Request, check_count, sampling_constraint
from shoal.engine.results import Result
from shoal.engine.runner import Runner
from shoal.library import arguments
from shoal.library.replies import Decision, Parsed, Reply, Stream, to_decision, to_object, to_reply
from shoal.library.scoring import Score, score_pairs, token_pairs
from shoal.library.waiting import Advance, awaitable, cancellable, progress_bar
from shoal.options import ChatOptions, LoadOptions, ModelOptions
from shoal.options.sampling import Sampling
from shoal.text.chat.conversation import Conversation
from shoal.text.chat.questions import Messages, Question
from shoal.text.constraints.constraint import Constraint

Prompt = str | Sequence[int] | Messages
Continuation = str | Sequence[int]
Tool = Callable[..., Any] | Mapping[str, Any]
_Awaitable = Callable[..., Coroutine[Any, Any, Any]]
_BY_PROMPT = ("prompts", "pictures", "samplings")  # fields of a `GenerateRequest`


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
    document_column: str | None
    sheet: str | None
    header_row: int | None
    separator: str | None
    encoding: str | None
    limit: int | None
    restart: bool
    retry_failed: bool
    think: bool | None
    reasoning_effort: str | None
    chat_template_kwargs: dict[str, Any] | None


class _ScoreKeywords(TypedDict, total=False):
    think: bool | str | None
    chat_template_kwargs: Mapping[str, Any] | None
    priority: int
    adapter: str | None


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
    `think` is False, True or an effort such as "low". `progress` shows a bar; None does for a long call on a terminal.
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
        sampling: Sampling | Sequence[Sampling] | None = None,
        *,
        think: bool | str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        prediction: str = "",
        priority: int = 0,
        adapter: str | None = None,
        progress: bool | None = None,
    ) -> list[Result]:
        """Run one prompt or many as a batch, with one `Sampling` or one for each. Returns their `n` choices in turn.

        `prediction` is text that the answer should be much like. It can make the answer faster, and never changes it.
        """
        base, chat = (
            self._base(None, priority, adapter, prediction),
            arguments.chat_options(think, chat_template_kwargs),
        )
        request, results = self._batched(prompts, sampling, base, chat), list[Result]()
        size = MAX_SEQUENCES // max(request.counts)
        with progress_bar(sum(request.counts), progress) as advance:
            for start in range(0, len(request.prompts), size):
                part = {name: getattr(request, name)[start : start + size] for name in _BY_PROMPT}
                results += self._start(replace(request, **part))._results(advance)
        owners = (tokens for tokens, count in zip(request.prompts, request.counts, strict=True) for _ in range(count))
        return [
            replace(result, index=index, prompt_token_ids=tokens)
            for index, (result, tokens) in enumerate(zip(results, owners, strict=False))
        ]

    def chat(
        self,
        messages: Messages,
        sampling: Sampling | None = None,
        *,
        tools: Sequence[Tool] = (),
        tool_choice: str = "auto",
        think: bool | str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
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
        conversation = with_chat_options(Conversation(messages), arguments.chat_options(think, chat_template_kwargs))
        conversation = arguments.with_tools(conversation, tools or (), tool_choice)
        return self._replies(replace(base, constraint=sampling_constraint(base.sampling)), [conversation])[0]

    def stream(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling: Sampling | Sequence[Sampling] | None = None,
        *,
        think: bool | str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        prediction: str = "",
        priority: int = 0,
        adapter: str | None = None,
    ) -> Stream:
        """As `generate`, a chunk at a time. A chunk's `index` is its result's."""
        base = replace(self._base(None, priority, adapter, prediction), streamed=True)
        return self._start(self._batched(prompts, sampling, base, arguments.chat_options(think, chat_template_kwargs)))

    @overload
    def score(  # type: ignore[overload-overlap]
        self, context: Prompt, continuations: str, **options: Unpack[_ScoreKeywords]
    ) -> Score: ...

    @overload
    def score(
        self, context: Prompt, continuations: Iterable[Continuation], **options: Unpack[_ScoreKeywords]
    ) -> list[Score]: ...

    def score(self, context: Prompt, continuations: Any, **options: Unpack[_ScoreKeywords]) -> Any:
        """How likely each continuation is after the context, which is computed once. After a chat, it starts the reply.

        A continuation is text or a list of token ids.
        """
        (scores,) = self.score_many([(context, continuations)], **options)
        return scores[0] if isinstance(continuations, str) else scores

    def score_many(
        self,
        items: Iterable[tuple[Prompt, Iterable[Continuation]]],
        *,
        think: bool | str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
        adapter: str | None = None,
        progress: bool | None = None,
    ) -> list[list[Score]]:
        """`score` for pairs of a context and its continuations, as one batch."""
        base, chat = self._base(None, priority, adapter), arguments.chat_options(think, chat_template_kwargs)
        encode = partial(self._request, base=base, chat=chat)
        pairs = [list(token_pairs(self._runner.model, *item, encode)) for item in arguments.scored_items(items)]
        scores = iter(score_pairs(list(chain(*pairs)), self._runs(priority, adapter), progress))
        return [list(islice(scores, len(own))) for own in pairs]

    @overload
    def parse(  # type: ignore[overload-overlap]  # a text is an iterable of texts too
        self,
        prompts: str | Messages,
        schema: type[Parsed],
        sampling: Sampling | None = None,
        *,
        think: bool | str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
        adapter: str | None = None,
        progress: bool | None = None,
    ) -> Parsed: ...

    @overload
    def parse(
        self,
        prompts: Iterable[str | Messages],
        schema: type[Parsed],
        sampling: Sampling | None = None,
        *,
        think: bool | str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
        adapter: str | None = None,
        progress: bool | None = None,
    ) -> list[Parsed | ShoalError]: ...

    def parse(
        self,
        prompts: Any,
        schema: type[Parsed],
        sampling: Sampling | None = None,
        *,
        think: bool | str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
        adapter: str | None = None,
        progress: bool | None = None,
    ) -> Any:
        """The reply as an object of the Pydantic class `schema`. Text is a user's message.

        An answer that is cut off, or that the class refuses, raises. In a list, its error takes its place.
        """
        base, (chats, is_one) = self._base(sampling, priority, adapter), arguments.chats(prompts)
        if base.sampling.n != 1 or sampling_constraint(base.sampling):
            raise RequestError("parse gives one answer, in its schema; leave out n, json_schema, regex and grammar")
        base = replace(base, constraint=Constraint.from_schema(arguments.class_schema(schema), "schema"))
        options = arguments.chat_options(think, chat_template_kwargs)
        conversations = [with_chat_options(Conversation(chat), options) for chat in chats]
        with progress_bar(len(chats), progress) as advance:
            replies = arguments.in_slices(partial(self._replies, base, advance=advance), conversations)
        objects = [to_object(reply, schema) for reply in replies]
        if is_one and isinstance(objects[0], ShoalError):
            raise objects[0]
        return objects[0] if is_one else objects

    @overload
    def choose(  # type: ignore[overload-overlap]
        self,
        prompts: str | Messages,
        choices: Sequence[str],
        *,
        priority: int = 0,
        adapter: str | None = None,
        progress: bool | None = None,
    ) -> Decision: ...

    @overload
    def choose(
        self,
        prompts: Iterable[str | Messages],
        choices: Sequence[str],
        *,
        priority: int = 0,
        adapter: str | None = None,
        progress: bool | None = None,
    ) -> list[Decision]: ...

    def choose(
        self,
        prompts: Any,
        choices: Sequence[str],
        *,
        priority: int = 0,
        adapter: str | None = None,
        progress: bool | None = None,
    ) -> Any:
        """Show the model the choices, and score each one as its whole reply. Text is a user's message."""
        run, (chats, is_one) = self._runs(priority, adapter), arguments.chats(prompts)
        question = Question(arguments.texts(choices, "choices"))

        def decide(some: list[Messages]) -> list[Decision]:
            results = run(decision_request(self._runner.model, ((chat, question) for chat in some)), advance)
            return [to_decision(question.labels, probabilities(result)) for result in results]

        with progress_bar(len(chats), progress) as advance:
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
        progress: bool | None = None,
    ) -> Floats:
        """A float32 row for each text, or one vector for one text. `input_type` is "query" or "document"."""
        from shoal.library.retrieval import embed

        run, is_one = self._runs(priority, adapter), isinstance(texts, str)
        items = arguments.texts([texts] if is_one else texts, "texts")
        fields = {"input_type": input_type, "prompt_name": prompt_name, "dimensions": dimensions, "truncate": truncate}
        with progress_bar(len(items), progress) as advance:
            vectors = embed(self._runner.model, lambda request: run(request, advance), items, **fields)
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
        progress: bool | None = None,
    ) -> list[tuple[int, float]]:
        """Each document's index and relevance, best first."""
        from shoal.library.retrieval import rerank

        run, items = self._runs(priority, adapter), arguments.texts(documents, "documents")
        fields = {"query": query, "top_n": top_n, "instruction": instruction}
        with progress_bar(len(items), progress) as advance:
            return rerank(self._runner.model, lambda request: run(request, advance), items, **fields)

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

    def add_adapter(self, name: str, source: str | os.PathLike[str], *, replace: bool = False) -> None:
        """Load a LoRA adapter while requests run. With `replace`, it takes the place of any that has this name.

        Requests in flight end on the adapter that they began with. The files may be overwritten once this returns.
        """
        (checked,) = (ModelOptions(adapters={name: source}).adapters or {}).values()
        self._runner.add_adapter(name, locate_lora(checked), replaces=replace)

    def remove_adapter(self, name: str) -> None:
        self._runner.remove_adapter(name)

    def update_weights(self, weights: Weights) -> None:
        """Replace weights by a folder's, or by pairs of a name and an array, as `named_parameters()` gives.

        They are checked first, and any error leaves the old ones answering. Requests in flight end on the old ones.
        """
        self._runner.update_weights(weights)

    def reset_prefix_cache(self) -> None:
        """No later request reuses what an earlier one has computed."""
        self._runner.reset_prefix_cache()

    @property
    def system_fingerprint(self) -> str:
        """Names the weights, their quantisation and the version of the arithmetic that answer now."""
        return self._runner.model.provenance.system_fingerprint

    # The same calls, to await. Cancelling the task cancels its requests.
    agenerate, achat, ascore_many = awaitable(generate), awaitable(chat), awaitable(score_many)
    aembed, arerank, aupdate_weights = awaitable(embed), awaitable(rerank), awaitable(update_weights)
    ascore: _Awaitable = awaitable(score)
    aparse: _Awaitable = awaitable(parse)
    achoose: _Awaitable = awaitable(choose)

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
        return cancellable(Stream(self._runner.submit(request), self._runner, self))

    def _runs(self, priority: int, adapter: str | None) -> Callable[[Request, Advance | None], list[Result]]:
        """A function that runs a request to its end, with these settings."""
        self._base(None, priority, adapter)
        return lambda request, advance: self._start(replace(request, priority=priority, adapter=adapter))._results(
            advance
        )

    def _replies(
        self, base: GenerateRequest, conversations: list[Conversation], advance: Advance | None = None
    ) -> list[Reply]:
        """Each conversation is a request of its own, since a reply's grammar and format depend on its conversation."""
        requests = [chat_request(self._runner.model, conversation, base) for conversation in conversations]
        with ExitStack() as running:
            streams = [running.enter_context(closing(self._start(request))) for request in requests]
            return [
                to_reply(replace(stream._results(advance)[0], prompt_token_ids=each.prompts[0]), each.reply)
                for stream, each in zip(streams, requests, strict=True)
            ]

    def _batched(self, prompts: Any, sampling: Any, base: GenerateRequest, chat: ChatOptions) -> GenerateRequest:
        """One request for all the prompts."""
        items = [prompts] if isinstance(prompts, str) else arguments.as_list(prompts)
        if items and isinstance(items[0], Integral | Mapping):
            items = [items]
        check_count(min(len(items), 1), 1)
        base = replace(base, samplings=arguments.samplings(sampling, len(items)))
        return as_one_request(base, [self._request(each, base, chat) for each in items])

    def _request(self, prompt: Any, base: GenerateRequest, chat: ChatOptions) -> GenerateRequest:
        checked = prompt if isinstance(prompt, str) else arguments.as_list(prompt)
        return prompt_request(self._runner.model, checked, base, chat)
