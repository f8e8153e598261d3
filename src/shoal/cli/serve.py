"""shoal serve"""

import signal
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Option

from shoal.api.access import Access
from shoal.api.server import HttpServer
from shoal.cli import tune_interpreter
from shoal.cli.flags import Flags, with_option_flags
from shoal.cli.logs import log_as_server
from shoal.cli.settings import KeyFile, load_options, read_settings
from shoal.cluster.control.start import started_head
from shoal.options import ServerOptions
from shoal.service.registry import Registry


@with_option_flags
def serve(
    flags: Annotated[ServerOptions, Flags()],
    config: Annotated[Path | None, Option(envvar="SHOAL_CONFIG", help="A TOML file of flags and models.")] = None,
) -> None:
    """Serve the OpenAI, Anthropic, Ollama and llama.cpp APIs. Any downloaded model loads on its first request.

    Each flag can also come from a variable, such as SHOAL_CTX_SIZE, or else from the --config file.

    \b
    shoal serve HuggingFaceTB/SmolLM2-135M-Instruct
    shoal serve a.gguf b.gguf --host 0.0.0.0 --api-key KEY
    shoal serve --config shoal.toml
    shoal serve big.gguf --cluster --host 0.0.0.0 --api-key KEY --min-nodes 3
    """
    key_file, server = KeyFile(flags, config), None
    options, models = read_settings(flags, config)
    log_as_server(options.log_format, lambda: server is not None and server.started.is_set())
    access = Access(options, key_file.read_changes)
    registry = Registry(
        models,
        load_options(options),
        allow_downloads=options.allow_downloads,
        max_queue=options.max_queue,
        idle_timeout=options.idle_timeout,
        adapter_dir=options.adapter_dir,
    )
    server = HttpServer(registry, access, options.host, options.port)
    with started_head(options, options.host, options) if options.cluster else nullcontext() as registry.cluster:
        # uvicorn drains on these signals and then raises them again for the handlers that were set before it.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: server.stop())
        tune_interpreter()
        server.run()
