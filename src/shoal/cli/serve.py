"""shoal serve"""

import signal
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from shoal.cli import flags
from shoal.cli.flag_groups import with_flag_groups
from shoal.cli.process import tune_interpreter
from shoal.cli.settings import keys
from shoal.cli.settings.config import read_config
from shoal.cli.settings.served import served_models
from shoal.cluster.control.start import ClusterOptions, started_head
from shoal.engine.hosting.loading import LoadOptions
from shoal.engine.hosting.registry import MAX_QUEUE, Registry


@with_flag_groups(options=flags.loading, cluster=flags.cluster)
def serve(
    context: Context,
    options: LoadOptions,
    cluster: ClusterOptions | None,
    models: Annotated[list[str] | None, Argument(metavar="[MODEL]...", help="Models to load at the start.")] = None,
    config: Annotated[
        Path | None,
        Option(envvar="SHOAL_CONFIG", callback=read_config, is_eager=True, help="A TOML file of flags and models."),
    ] = None,
    alias: Annotated[
        list[str] | None, Option(metavar="NAME[=MODEL]", help="Another name for a model, or the first. Repeatable.")
    ] = None,
    idle_timeout: Annotated[
        str | None, Option(metavar="TIME", help="Unload a model that is idle this long, as in 10m.  [default: never]")
    ] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8080,
    api_key: Annotated[str | None, Option(envvar="SHOAL_API_KEY", help="The key that clients must send.")] = None,
    api_keys: Annotated[
        list[str] | None, Option(metavar="NAME=KEY", help="A key whose use is counted under its name. Repeatable.")
    ] = None,
    allow_downloads: Annotated[
        bool, Option("--allow-downloads", help="Let requests download and delete models.")
    ] = False,
    allow_origin: Annotated[list[str] | None, Option(help="Let pages from this origin call. Repeatable.")] = None,
    allow_host: Annotated[list[str] | None, Option(help="Answer to this DNS name too. Repeatable.")] = None,
    allow_image_host: Annotated[
        list[str] | None, Option(metavar="HOST[:PORT]", help="Fetch pictures from this host. Repeatable.")
    ] = None,
    max_queue: Annotated[int, Option(min=0, help="Requests that may wait for each model.")] = MAX_QUEUE,
    disk_cache: Annotated[
        str | None, Option(metavar="SIZE", help="Keep long prompts' KV on disk, up to this. 0 is off.  [default: 4GB]")
    ] = None,
) -> None:
    """Serve the OpenAI, Anthropic, Ollama and llama.cpp APIs. Any downloaded model loads on its first request.

    Each flag can also come from a variable, such as SHOAL_CTX_SIZE, or else from the --config file.

    \b
    shoal serve HuggingFaceTB/SmolLM2-135M-Instruct
    shoal serve a.gguf b.gguf --host 0.0.0.0 --api-key KEY
    shoal serve --config shoal.toml
    shoal serve big.gguf --cluster --host 0.0.0.0 --api-key KEY --min-nodes 3
    """
    # Imported here so that the other commands start sooner.
    from shoal.api.access import Access
    from shoal.api.server import HttpServer

    single_key, named_keys = keys.api_keys(api_key, api_keys or ())
    options = replace(options, disk_cache=flags.parse_disk_cache(disk_cache))
    registry = Registry(
        served_models(context, models or (), alias or ()),
        options,
        allow_downloads=allow_downloads,
        max_queue=max_queue,
        idle_timeout=flags.parse_idle_timeout(idle_timeout),
    )
    origins = [origin.rstrip("/") for origin in allow_origin or ()]
    access = Access(single_key, origins, allow_host or (), [h.lower() for h in allow_image_host or ()], named_keys)
    server = HttpServer(registry, access, host, port)
    with started_head(cluster, host, options) if cluster else nullcontext() as registry.cluster:
        # uvicorn drains on these signals and then raises them again for the handlers that were set before it.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: server.stop())
        tune_interpreter()
        server.run()
