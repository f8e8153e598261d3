"""The flags that several commands share."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from shoal._errors import RequestError
from shoal.backends import select
from shoal.checkpoints.locate import served_name
from shoal.cluster.control.bootstrap.handshake import DEFAULT_PORT
from shoal.cluster.control.planning.placement import Split
from shoal.cluster.control.start import ClusterOptions
from shoal.engine.hosting.disk_cache import DiskCacheSize
from shoal.engine.hosting.durations import idle_seconds
from shoal.engine.hosting.loading import LoadOptions
from shoal.engine.requests.options import Sampling
from shoal.jobs.formats.text_files import decode_text
from shoal.models import build
from shoal.models.mixers import KvType

Model = Annotated[
    str, Argument(metavar="MODEL", help="A Hugging Face id, id:Q4_K_M, a folder, a .gguf file or Ollama's name:tag.")
]
Backend = Annotated[select.Backend, Option(help="The back end that runs the model.")]
Device = Annotated[
    str | None, Option(help="cuda or cuda:1 for torch; CPU, GPU or NPU for openvino; gpu or cpu for mlx.")
]
Quant = Annotated[build.Quant | None, Option(help="How safetensors are quantised at load.  [default: q8_0]")]
Threads = Annotated[int | None, Option(help="Compute threads.  [default: the usable performance cores]")]
CtxSize = Annotated[int | None, Option(help="Tokens in the longest request.  [default: the model's, if it fits]")]
KvTokens = Annotated[int | None, Option(help="Tokens in the shared KV pool.  [default: from the free memory]")]
Memory = Annotated[
    str | None, Option(metavar="SIZE", help="The most that models may take here, as in 8GB.  [default: what is free]")
]
Tls = Annotated[
    Path | None,
    Option(metavar="FOLDER", help="Encrypt the cluster's traffic, with the ca.crt, node.crt and node.key in there."),
]


def loading(
    backend: Backend = "auto",
    device: Device = None,
    quant: Quant = None,
    threads: Threads = None,
    ctx_size: CtxSize = None,
    parallel: Annotated[int, Option(help="Requests in a batch.")] = LoadOptions.parallel,
    kv_tokens: KvTokens = None,
    kv_type: Annotated[KvType, Option(help="q8_0 about halves the KV cache, and changes answers a little.")] = "f16",
    drafts: Annotated[bool, Option(help="Speculate with n-grams and any MTP head. The output is the same.")] = True,
    draft: Annotated[
        str | None, Option(metavar="MODEL", help="A small model with the same vocabulary, to speculate with.")
    ] = None,
    chat_template: Annotated[
        str | None, Option(metavar="TEXT|FILE", help="Jinja, or a file of it, in place of the model's own.")
    ] = None,
    lora: Annotated[
        list[str] | None,
        Option(metavar="NAME=PATH", help="A LoRA adapter: a PEFT folder, its hub id or a .gguf file. Repeatable."),
    ] = None,
) -> LoadOptions:
    return LoadOptions(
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
        chat_template=None if chat_template is None else text_or_file(chat_template, "--chat-template"),
        adapters=named_adapters(lora or []),
    )


def named_adapters(values: list[str]) -> dict[str, str]:
    """From NAME=PATH, or from a PATH alone, which is named as a model would be."""
    adapters: dict[str, str] = {}
    for value in values:
        is_named = "=" in value and not Path(value).exists()
        name, source = value.split("=", 1) if is_named else (served_name(value), value)
        if adapters.setdefault(name, source) != source:
            raise RequestError(f"--lora names two adapters {name!r}; give each its own NAME=PATH")
    return adapters


def sampling(
    max_tokens: Annotated[int | None, Option(help="The longest answer.  [default: the rest of the context]")] = None,
    temperature: Annotated[
        float | None, Option(help="0 picks the likeliest token.  [default: the model's, or 0.8]")
    ] = None,
    top_k: Annotated[int | None, Option(help="Keep this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Keep the likeliest tokens up to this probability.")] = None,
    min_p: Annotated[float | None, Option(help="Drop tokens under this share of the best one's probability.")] = None,
    repetition_penalty: Annotated[float | None, Option(help="Above 1 discourages tokens already seen.")] = None,
    presence_penalty: Annotated[float, Option(help="Subtracted from generated tokens' logits.")] = 0.0,
    frequency_penalty: Annotated[float, Option(help="The same, once for each occurrence.")] = 0.0,
    seed: Annotated[int | None, Option(help="Makes sampling reproducible.")] = None,
    stop: Annotated[list[str] | None, Option(help="End an answer before this text. Repeatable.")] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the model's end token.")] = False,
) -> Sampling:
    return Sampling(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        seed=seed,
        stop=stop or (),
        ignore_eos=ignore_eos,
    )


def cluster(
    cluster: Annotated[bool, Option("--cluster", help="Be the head of a cluster that other machines join.")] = False,
    cluster_port: Annotated[
        int | None, Option(min=0, max=65535, help=f"The port that nodes join on.  [default: {DEFAULT_PORT}]")
    ] = None,
    min_nodes: Annotated[int | None, Option(min=1, help="Wait for this many nodes, the head included.")] = None,
    split: Annotated[Split | None, Option(help="auto measures the nodes and links, and takes the fastest.")] = None,
    memory: Memory = None,
    cluster_tls: Tls = None,
    ray_address: Annotated[str | None, Option(metavar="HOST:PORT", help="Use a Ray cluster that is running.")] = None,
) -> ClusterOptions | None:
    given = {"cluster-port": cluster_port, "min-nodes": min_nodes, "split": split, "memory": memory}
    for flag, value in (given | {"cluster-tls": cluster_tls, "ray-address": ray_address}).items():
        if value is not None and not cluster:
            raise RequestError(f"--{flag} applies to a cluster; add --cluster, or leave it out")
    if ray_address and cluster_port is not None:
        raise RequestError("--cluster-port has no use with --ray-address, whose nodes join through Ray; leave it out")
    if not cluster:
        return None
    return ClusterOptions(
        port=DEFAULT_PORT if cluster_port is None else cluster_port,
        min_nodes=min_nodes or 1,
        split=split or "auto",
        memory=parse_size(memory),
        tls=cluster_tls,
        ray_address=ray_address,
    )


def parse_idle_timeout(text: str | None) -> float:
    seconds = math.inf if text is None else idle_seconds(text)
    if seconds is None:
        raise RequestError(f"--idle-timeout is {text!r:.40}; give a time such as 90s, 10m or 1h30m, or -1 for never")
    return seconds


def text_or_file(value: str, flag: str) -> str:
    """A value with a brace in it is the text itself, and any other names a file."""
    if "{" in value:
        return value
    try:
        return decode_input(Path(value).expanduser().read_bytes(), value)
    except OSError as error:
        raise RequestError(
            f"{flag} names {value!r}, which can't be read ({error.strerror}); give a file or the text"
        ) from None


def decode_input(data: bytes, source: str) -> str:
    try:
        return decode_text(data, source)
    except UnicodeDecodeError as error:
        raise RequestError(f"{source} is not valid text at byte {error.start}; save it as UTF-8") from None


def parse_disk_cache(text: str | None) -> DiskCacheSize:
    return "auto" if text is None else 0 if text.strip() == "0" else parse_size(text, "--disk-cache") or 0


def parse_size(text: str | None, flag: str = "--memory") -> int | None:
    """G and GB are 1,000 million bytes, as Shoal prints them, and Gi and GiB are 2**30. A bare number is bytes."""
    if text is None:
        return None
    from pydantic import ByteSize, TypeAdapter, ValidationError  # slow to import, and most commands don't need it

    class MemorySize(ByteSize):
        byte_sizes = ByteSize.byte_sizes | {f"{unit}i": ByteSize.byte_sizes[f"{unit}ib"] for unit in "kmgt"}
        byte_string_pattern = ByteSize.byte_string_pattern + r"\s*$"  # or "8GB 512MB" would be read as 8GB

    with suppress(ValidationError):
        if (size := TypeAdapter(MemorySize).validate_python(text)) >= 1_000_000:  # less means a forgotten unit
            return int(size)
    raise RequestError(f"{flag} is {text!r}; give a size with its unit, as in 800MB, 1.5GB or 16GiB")
