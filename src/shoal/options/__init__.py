"""Every option that a user can set, declared once: here, or for one request in `sampling`.

The command line's flags, the SHOAL_* variables, the keys of shoal.toml and the Python keywords all follow from these
classes. A field becomes a flag if its annotation has a `Flag`.
"""

import codecs
import inspect
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

import durationpy
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    JsonValue,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from shoal._errors import RequestError, Spelling
from shoal._literals import Backend, KvType, Quant, Split
from shoal.options.flag import Flag
from shoal.options.sampling import Sampling

DEFAULT_CLUSTER_PORT = 7380
MAX_LABELS = 255  # as /v1/decisions has it
_FOR_EVER = 100 * 365 * 86400  # seconds; a later expiry may not fit in a date


class OptionError(RequestError):
    """An option has a value of the wrong type, or out of range. `problem` is the message after the option's name."""

    code = "invalid_option"

    def __init__(self, setting: str, problem: str) -> None:
        super().__init__(f"`{setting}` {problem}", setting)
        self.problem = problem


class Options(BaseModel):
    """The base of each group of options. A bad value raises `OptionError`."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", defer_build=True)

    if not TYPE_CHECKING:  # type checkers derive a better signature from the fields

        def __init__(self, /, **values: Any) -> None:
            try:
                super().__init__(**values)
            except ValidationError as error:
                raise _option_error(type(self), error) from None

    def given(self) -> dict[str, Any]:
        """The options that were set, as opposed to left at their defaults."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    def replace(self, **changes: Any) -> Self:
        return type(self)(**self.given() | changes)

    @classmethod
    def taken_from(cls, other: "Options", **more: Any) -> Self:
        """This group, with the values that a larger or an overlapping group has for it."""
        return cls(**{name: value for name, value in other.given().items() if name in cls.model_fields} | more)


def _option_error(schema: type[Options], error: ValidationError) -> RequestError:
    problem = error.errors()[0]
    if isinstance(cause := problem.get("ctx", {}).get("error"), RequestError):
        return cause
    where = str(problem["loc"][0])
    name = next((name for name, each in schema.model_fields.items() if each.alias == where), where)
    if problem["type"] == "extra_forbidden":
        return OptionError(name, f"is not an option; the options are {', '.join(flags_of(schema))}")
    flag = flags_of(schema).get(name)
    value = "not valid" if flag and flag.is_secret else f"{problem['input']!r:.40}"
    advice = cause or f"it {problem['msg'].partition(' ')[2]}"  # pydantic's messages begin "Input should"
    return OptionError(name, f"is {value}; {advice}")


def parse_duration(duration: float | str) -> float | None:
    """Seconds, from a number of them or a text such as 1h30m. A negative time is infinite; a malformed one is None."""
    if isinstance(duration, str):
        text = duration.strip()
        try:
            duration = durationpy.from_str(text if re.search("[a-z]", text) else f"{text}s").total_seconds()
        except ValueError:
            return None
    return duration if 0 <= duration < _FOR_EVER else math.inf


def _duration(value: Any) -> float:
    if type(value) not in (int, float, str) or (seconds := parse_duration(value)) is None:
        raise ValueError("give a time such as 90s, 10m or 1h30m, or -1 for never")
    return seconds


class _MemorySize(ByteSize):
    """G and GB are 1,000 million bytes, as Shoal prints them, and Gi and GiB are 2**30. A bare number is bytes."""

    byte_sizes = ByteSize.byte_sizes | {f"{unit}i": ByteSize.byte_sizes[f"{unit}ib"] for unit in "kmgt"}
    byte_string_pattern = ByteSize.byte_string_pattern + r"\s*$"  # or "8GB 512MB" would be read as 8GB


def _size(value: Any) -> int:
    with suppress(ValidationError):
        if (size := TypeAdapter(_MemorySize).validate_python(str(value))) >= 1_000_000:  # less means a forgotten unit
            return int(size)
    raise ValueError("give a size with its unit, as in 800MB, 1.5GB or 16GiB")


def _size_or_zero(value: Any) -> int:
    return 0 if str(value).strip() == "0" else _size(value)


def _model_source(value: Any) -> str:
    if not (isinstance(value, str | os.PathLike) and (source := os.fspath(value))):
        raise ValueError("give a path or a Hugging Face id")
    return str(source)


def _adapters(value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping | None) or not all(isinstance(name, str) and name.strip() for name in value or ()):
        raise ValueError("each adapter needs a name and a path")
    return {name: _model_source(source) for name, source in (value or {}).items()}


ModelSource = Annotated[str | os.PathLike[str], PlainValidator(_model_source)]
IdleTimeout = Annotated[
    float,
    BeforeValidator(_duration),
    Flag("Unload a model that is idle this long, as in 10m.  [default: never]", "TIME", form="text"),
]


class ComputeOptions(Options):
    """Where one machine computes."""

    backend: Annotated[Backend, Flag("The back end that runs the model.")] = "auto"
    device: Annotated[
        str | None, Flag("cuda or cuda:1 for torch; CPU, GPU or NPU for openvino; gpu or cpu for mlx.")
    ] = None
    threads: Annotated[
        int | None, Field(ge=1, le=1024), Flag("Compute threads.  [default: the usable performance cores]")
    ] = None
    memory: Annotated[
        int | str | None,
        BeforeValidator(lambda value: None if value is None else _size(value)),
        Flag("The most that models may take here, as in 8GB.  [default: what is free]", "SIZE", form="text"),
    ] = None
    gpu_memory: Annotated[
        int | str | None,
        BeforeValidator(lambda value: None if value is None else _size(value)),
        Flag("The most that models may take on each GPU card.  [default: what is free]", "SIZE", form="text"),
    ] = None

    def capped(self, free: int) -> int:
        """The bytes that models may take, of those that are free."""
        return min(free, int(self.memory or free))


class ModelOptions(ComputeOptions):
    """How a model is loaded. These are the keywords of `Engine`."""

    quant: Annotated[Quant | None, Flag("How safetensors are quantised at load.  [default: q8_0]")] = None
    ctx_size: Annotated[
        int | None, Field(ge=1, le=1 << 24), Flag("Tokens in the longest request.  [default: the model's, if it fits]")
    ] = None
    parallel: Annotated[int, Field(ge=1, le=1024), Flag("Requests in a batch; 256 if experts stay on the disk.")] = 32
    kv_tokens: Annotated[
        int | None, Field(ge=1, le=1 << 30), Flag("Tokens in the shared KV pool.  [default: from the free memory]")
    ] = None
    kv_type: Annotated[KvType, Flag("q8_0 about halves the KV cache, and changes answers a little.")] = "f16"
    drafts: Annotated[bool, Flag("Speculate from known text and any MTP head. The output is the same.")] = True
    draft: Annotated[
        ModelSource | None,
        Flag("A draft head, or a small model with the same vocabulary, to speculate with.", "MODEL", form="model"),
    ] = None
    chat_template: Annotated[
        str | None, Flag("Jinja, or a file of it, in place of the model's own.", "TEXT|FILE", form="text_or_file")
    ] = None
    truncate_inputs: Annotated[bool, Flag("Cut a text that is too long to embed, and don't refuse it.")] = False
    adapters: Annotated[
        Mapping[str, str | os.PathLike[str]] | None,
        PlainValidator(_adapters),
        Flag("A LoRA adapter: a PEFT folder, its hub id or a .gguf file.", "NAME=PATH", "lora", "named_models"),
    ] = None


class LoadOptions(ModelOptions):
    """A model's final options, checked against each other, with the two that only a server sets."""

    adapters: Annotated[Mapping[str, str | os.PathLike[str]], PlainValidator(_adapters)] = Field(default_factory=dict)
    disk_cache: Annotated[int, Field(ge=0)] | Literal["auto"] = 0  # bytes; auto is the default size, where supported
    sampling_defaults: Mapping[str, Any] = Field(default_factory=dict)  # they beat the checkpoint's

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.draft is not None and not self.drafts:
            raise RequestError("`draft` can't be used with `drafts=False`; leave out one of them", "draft")
        if self.ctx_size and self.kv_tokens and self.kv_tokens < self.ctx_size:
            raise RequestError(
                f"`kv_tokens` is {self.kv_tokens:,}, too few for one request of `ctx_size` {self.ctx_size:,}; "
                "raise the first or lower the second",
                "kv_tokens",
            )
        return self


class MemberOptions(Options):
    """What every machine of a cluster sets for itself, besides its `ComputeOptions`."""

    cluster_tls: Annotated[
        Path | None,
        Flag("Encrypt the cluster's traffic, with the ca.crt, node.crt and node.key in there.", "FOLDER", form="path"),
    ] = None


class ClusterOptions(MemberOptions):
    """How a cluster's head starts."""

    cluster: Annotated[bool, Flag("Be the head of a cluster that other machines join.")] = False
    cluster_port: Annotated[int, Field(ge=0, le=65535), Flag("The port that nodes join on.")] = DEFAULT_CLUSTER_PORT
    min_nodes: Annotated[int, Field(ge=1), Flag("Wait for this many nodes, the head included.")] = 1
    split: Annotated[Split, Flag("auto measures the nodes and links, and takes the fastest.")] = "auto"
    ray_address: Annotated[str | None, Flag("Use a Ray cluster that is running.", "HOST:PORT")] = None

    def check_cluster(self) -> None:
        """Refuse options that would have no effect."""
        given = [name for name in ClusterOptions.model_fields if name in self.model_fields_set and name != "cluster"]
        if given and not self.cluster:
            raise RequestError(f"`{given[0]}` applies to a cluster; add `cluster=True`, or leave it out", given[0])
        if self.ray_address and "cluster_port" in given:
            raise RequestError(
                "`cluster_port` has no use with `ray_address`, whose nodes join through Ray; leave it out",
                "cluster_port",
            )


class ServerOptions(ClusterOptions, ModelOptions):
    """The options of `shoal serve`. A model's table in shoal.toml may override the `ModelOptions`."""

    models: Annotated[list[str], Flag("Models to load at the start.", "[MODEL]...", form="model")] = []
    alias: Annotated[list[str], Flag("Another name for a model, or for the first.", "NAME[=MODEL]")] = []
    idle_timeout: IdleTimeout = math.inf
    host: Annotated[str, Flag("The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535), Flag("0 picks a free one.")] = 8080
    api_key: Annotated[str | None, Flag("The key that clients must send.", is_secret=True)] = None
    api_keys: Annotated[
        list[str], Flag("A key that is a user of its own.", "NAME=KEY", form="pairs", is_secret=True)
    ] = []
    admin_keys: Annotated[list[str], Flag("A key that may manage models, and see others' use.", "NAME")] = []
    key_max_requests: Annotated[
        list[str], Flag("Requests in flight for each key, or for one.", "[NAME=]N", form="limits")
    ] = []
    key_tokens_per_minute: Annotated[
        list[str], Flag("Tokens a minute for each key, or for one.", "[NAME=]N", form="limits")
    ] = []
    share_cache: Annotated[bool, Flag("Keys share cached prompts, and so can tell what others have sent.")] = False
    allow_downloads: Annotated[bool, Flag("Let admins download and delete models.")] = False
    adapter_dir: Annotated[
        Path | None, Flag("Let admins load and unload the adapters in this folder.", "FOLDER", form="path")
    ] = None
    allow_origin: Annotated[list[str], Flag("Let pages from this origin call.")] = []
    allow_host: Annotated[list[str], Flag("Answer to this DNS name too.")] = []
    allow_image_host: Annotated[list[str], Flag("Fetch pictures from this host.", "HOST[:PORT]")] = []
    max_queue: Annotated[int, Field(ge=0), Flag("Requests of each key that may wait for each model.")] = 1024
    log_format: Annotated[Literal["text", "json"], Flag("json makes each line of the log an object.")] = "text"
    disk_cache: Annotated[
        int | None,
        BeforeValidator(_size_or_zero),
        Flag("Keep long prompts' KV on disk, up to this. 0 is off.  [default: 4GB]", "SIZE", form="text"),
    ] = None


SEPARATOR_NAMES = {"comma": ",", "semicolon": ";", "tab": "\t", "bar": "|"}


def _separator(value: str) -> str:
    separator = SEPARATOR_NAMES.get(value.lower(), "\t" if value == r"\t" else value)
    if separator != "none" and (len(separator) != 1 or separator in '"\r\n\0'):
        raise ValueError(f"give {', '.join(SEPARATOR_NAMES)}, another single character, or none for one column")
    return separator


def _encoding(value: str) -> str:
    """Python's own name for it. Codecs such as base64 and idna are not encodings of text files."""
    try:
        b"\xff".decode(value, "replace")
        return codecs.lookup(value).name
    except (LookupError, ValueError):
        raise ValueError("give an encoding such as utf-8, windows-1252, windows-1251, gbk or shift-jis") from None


class ChatOptions(Options):
    """What a chat template is told besides the messages."""

    think: Annotated[bool | None, Flag("Have a reasoning model think first, or not.  [default: the model's]")] = None
    reasoning_effort: Annotated[str | None, Flag("low, medium or high, where the model has such levels.", "LEVEL")] = (
        None
    )
    chat_template_kwargs: Annotated[
        dict[str, JsonValue] | None,
        Flag("Variables for the chat template, or a file of them.", "JSON", form="json_or_file"),
    ] = None

    @property
    def effort_or_switch(self) -> bool | str | None:
        return False if self.think is False else self.reasoning_effort or self.think

    def chat_options(self) -> dict[str, Any]:
        """Those that are set."""
        return {name: value for name in ChatOptions.model_fields if (value := getattr(self, name)) is not None}


class JobOptions(ChatOptions):
    """What a job asks of each row, and which rows it runs."""

    template: Annotated[str | None, Flag("The prompt, with {column} for a value; or a file of it.")] = None
    system: Annotated[str | None, Flag("A system message for every row; or a file of it.")] = None
    json_schema: Annotated[
        dict[str, Any] | None, Flag("A JSON schema for every answer, or a file of it.", form="json_or_file")
    ] = None
    choices: Annotated[
        list[str], Flag("Label each row with the likeliest of these, and its confidence.", "A,B,C", form="csv")
    ] = []
    image_column: Annotated[str | None, Flag("A column of pictures' paths, relative to the input file.", "NAME")] = None
    document_column: Annotated[str | None, Flag("A column of paths of PDFs or text files, likewise.", "NAME")] = None
    sheet: Annotated[str | None, Flag("The workbook's sheet to read.", "NAME")] = None
    header_row: Annotated[
        int | None, Field(ge=0, le=1 << 31), Flag("The line that has the columns' names, or 0 if none has.", "N")
    ] = None
    separator: Annotated[
        Annotated[str, AfterValidator(_separator)] | None,
        Flag("Between a text file's columns: comma, semicolon, tab, bar, a character, or none.", "NAME", form="text"),
    ] = None
    encoding: Annotated[
        Annotated[str, AfterValidator(_encoding)] | None,
        Flag("A text file's encoding, such as utf-8, windows-1251 or gbk.", "NAME", form="text"),
    ] = None
    limit: Annotated[
        int | None, Field(ge=1), Flag("A trial: answer the first N rows, show them, and time them.", "N")
    ] = None
    restart: Annotated[bool, Flag("Start again after a change, as of the prompt. The earlier answers are kept.")] = (
        False
    )
    retry_failed: Annotated[bool, Flag("Run the failed rows again. They, --max-tokens and --ctx-size may change.")] = (
        False
    )
    sampling: dict[str, Any] = {}  # fields of `Sampling`, which override those of a row's own request

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.restart and self.retry_failed:
            raise RequestError(
                "`restart=True` answers every row again, and `retry_failed=True` only the failed ones; "
                "give one of them",
                "restart",
            )
        if not self.choices:
            return self
        if not 2 <= len(self.choices) <= MAX_LABELS:
            raise OptionError("choices", f"takes 2 to {MAX_LABELS} labels, and has {len(self.choices)}")
        if not all(choice.strip() for choice in self.choices):
            raise OptionError("choices", "has a label that is empty; give each one a name")
        if repeated := [choice for choice, count in Counter(self.choices).items() if count > 1]:
            raise OptionError("choices", f"has {repeated[0]!r:.60} twice; give each label once")
        if unused := [name for name in self.request_options() if name not in ("system", "choices")]:
            raise OptionError("choices", f"scores its labels and samples nothing; leave out {mentions(unused)}")
        return self

    @property
    def has_files(self) -> bool:
        return self.image_column is not None or self.document_column is not None

    def request_options(self) -> dict[str, Any]:
        """The options that are set and that change each row's request, sampling fields included."""
        values = {"system": self.system, "json_schema": self.json_schema, "choices": self.choices or None}
        return {
            name: value for name, value in (values | self.chat_options() | self.sampling).items() if value is not None
        }


@cache
def flags_of(schema: type) -> dict[str, Flag]:
    """The fields of `Sampling` or of an `Options` class that have a flag."""
    hints: dict[str, Any] = {}
    for base in reversed(schema.__mro__):
        hints |= {name: hint for name, hint in inspect.get_annotations(base).items() if name not in hints}
    return {name: each for name, hint in hints.items() for each in get_args(hint) if isinstance(each, Flag)}


def flag_spelling(*schemas: type) -> Spelling:
    """Spells the options of these classes as the command line does."""

    def spell(name: str, value: str | None) -> str | None:
        if not (flag := next((flags_of(each)[name] for each in schemas if name in flags_of(each)), None)):
            return None
        word = (flag.name or name).replace("_", "-")
        return f"--no-{word}" if value == "False" else f"--{word}" if value in (None, "True") else f"--{word} {value}"

    return spell


def mentions(names: Iterable[str]) -> str:
    """Settings as a message mentions them."""
    return " and ".join(f"`{name}`" for name in names)


# For a server's clients, whose requests have their own names for sampling, and for the command line.
SERVER_FLAGS = flag_spelling(ServerOptions)
COMMAND_FLAGS = flag_spelling(ServerOptions, JobOptions, Sampling)
