"""shoal serve"""

import gc
import signal
import sys
from contextlib import ExitStack
from typing import Annotated

from typer import Argument, Option

from shoal._errors import RequestError
from shoal.cli import cluster_flags
from shoal.cli import loading_flags as flags
from shoal.cluster.door import DEFAULT_PORT
from shoal.cluster.placement import Split
from shoal.cluster.runtime import NodeOptions
from shoal.cluster.start import ClusterOptions, started_head
from shoal.engine.loading import LoadOptions
from shoal.engine.registry import MAX_QUEUE, Registry


def serve(
    models: Annotated[list[str] | None, Argument(metavar="[MODEL]...", help="Models to load at the start.")] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8080,
    api_key: Annotated[str | None, Option(envvar="SHOAL_API_KEY", help="The key that clients must send.")] = None,
    allow_downloads: Annotated[bool, Option("--allow-downloads", help="Let requests download models.")] = False,
    allow_origin: Annotated[list[str] | None, Option(help="Let pages from this origin call. Repeatable.")] = None,
    allow_host: Annotated[list[str] | None, Option(help="Answer to this DNS name too. Repeatable.")] = None,
    max_queue: Annotated[int, Option(min=0, help="Requests that may wait for each model.")] = MAX_QUEUE,
    cluster: Annotated[bool, Option("--cluster", help="Be the head of a cluster that other machines join.")] = False,
    cluster_port: Annotated[
        int | None, Option(min=0, max=65535, help=f"The port that they join on.  [default: {DEFAULT_PORT}]")
    ] = None,
    min_nodes: Annotated[int | None, Option(min=1, help="Wait for this many nodes, the head included.")] = None,
    split: Annotated[Split | None, Option(help="auto makes replicas if the model fits on every node.")] = None,
    memory: cluster_flags.Memory = None,
    cluster_tls: cluster_flags.Tls = None,
    ray_address: Annotated[str | None, Option(metavar="HOST:PORT", help="Use a Ray cluster that is running.")] = None,
    backend: flags.Backend = "auto",
    quant: flags.Quant = None,
    threads: flags.Threads = None,
    ctx_size: flags.CtxSize = None,
    parallel: flags.Parallel = flags.PARALLEL,
    kv_tokens: flags.KvTokens = None,
    drafts: flags.Drafts = True,
) -> None:
    """Serve the OpenAI, Anthropic, Ollama and llama.cpp APIs. Any downloaded model loads on its first request.

    \b
    shoal serve HuggingFaceTB/SmolLM2-135M-Instruct
    shoal serve a.gguf b.gguf --host 0.0.0.0 --api-key KEY
    shoal serve big.gguf --cluster --host 0.0.0.0 --api-key KEY --min-nodes 3
    """
    # Imported here so that the other commands start sooner.
    from shoal.api.access import Access
    from shoal.api.server import Server

    if api_key is not None and not api_key.strip():
        raise RequestError("--api-key is empty; give a key, or leave the flag out to serve without one")
    given = {"cluster-port": cluster_port, "min-nodes": min_nodes, "split": split, "memory": memory}
    for flag, value in (given | {"cluster-tls": cluster_tls, "ray-address": ray_address}).items():
        if value is not None and not cluster:
            raise RequestError(f"--{flag} applies to a cluster; add --cluster, or leave it out")
    if ray_address and cluster_port is not None:
        raise RequestError("--cluster-port has no use with --ray-address, whose nodes join through Ray; leave it out")
    options = LoadOptions(
        backend=backend,
        quant=quant,
        threads=threads,
        ctx_size=ctx_size,
        parallel=parallel,
        kv_tokens=kv_tokens,
        drafts=drafts,
    )
    registry = Registry(models or [], options, allow_downloads=allow_downloads, max_queue=max_queue)
    origins = [origin.rstrip("/") for origin in allow_origin or ()]
    server = Server(registry, Access(api_key and api_key.strip(), origins, allow_host or ()), host, port)
    with ExitStack() as stack:
        if cluster:
            settings = ClusterOptions(
                host=host,
                port=DEFAULT_PORT if cluster_port is None else cluster_port,
                min_nodes=min_nodes or 1,
                split=split or "auto",
                tls=cluster_tls,
                ray_address=ray_address,
                node=NodeOptions(backend=backend, threads=threads, memory=cluster_flags.parse_size(memory)),
            )
            registry.cluster = stack.enter_context(started_head(settings))
        # uvicorn drains on these signals and then sends them again, to the handlers that it found.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: server.stop())
        # A model's thread needs the GIL between steps, and shouldn't wait 5 ms for a thread that renders a template.
        sys.setswitchinterval(0.0005)
        gc.freeze()  # full collections would otherwise walk every imported module, and stall the streams
        server.run()
