"""shoal serve"""

import signal
from contextlib import nullcontext
from typing import Annotated

from typer import Argument, Option

from shoal._errors import RequestError
from shoal.cli import flags
from shoal.cli.flag_groups import with_flag_groups
from shoal.cli.process import tune_interpreter
from shoal.cluster.control.start import ClusterOptions, started_head
from shoal.engine.hosting.loading import LoadOptions
from shoal.engine.hosting.registry import MAX_QUEUE, Registry


@with_flag_groups(options=flags.loading, cluster=flags.cluster)
def serve(
    options: LoadOptions,
    cluster: ClusterOptions | None,
    models: Annotated[list[str] | None, Argument(metavar="[MODEL]...", help="Models to load at the start.")] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8080,
    api_key: Annotated[str | None, Option(envvar="SHOAL_API_KEY", help="The key that clients must send.")] = None,
    allow_downloads: Annotated[bool, Option("--allow-downloads", help="Let requests download models.")] = False,
    allow_origin: Annotated[list[str] | None, Option(help="Let pages from this origin call. Repeatable.")] = None,
    allow_host: Annotated[list[str] | None, Option(help="Answer to this DNS name too. Repeatable.")] = None,
    allow_image_host: Annotated[
        list[str] | None, Option(metavar="HOST[:PORT]", help="Fetch pictures from this host. Repeatable.")
    ] = None,
    max_queue: Annotated[int, Option(min=0, help="Requests that may wait for each model.")] = MAX_QUEUE,
) -> None:
    """Serve the OpenAI, Anthropic, Ollama and llama.cpp APIs. Any downloaded model loads on its first request.

    \b
    shoal serve HuggingFaceTB/SmolLM2-135M-Instruct
    shoal serve a.gguf b.gguf --host 0.0.0.0 --api-key KEY
    shoal serve big.gguf --cluster --host 0.0.0.0 --api-key KEY --min-nodes 3
    """
    # Imported here so that the other commands start sooner.
    from shoal.api.access import Access
    from shoal.api.server import HttpServer

    if api_key is not None and not api_key.strip():
        raise RequestError("--api-key is empty; give a key, or leave the flag out to serve without one")
    registry = Registry(models or [], options, allow_downloads=allow_downloads, max_queue=max_queue)
    origins = [origin.rstrip("/") for origin in allow_origin or ()]
    access = Access(api_key and api_key.strip(), origins, allow_host or (), [h.lower() for h in allow_image_host or ()])
    server = HttpServer(registry, access, host, port)
    with started_head(cluster, host, options) if cluster else nullcontext() as registry.cluster:
        # uvicorn drains on these signals and then raises them again for the handlers that were set before it.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: server.stop())
        tune_interpreter()
        server.run()
