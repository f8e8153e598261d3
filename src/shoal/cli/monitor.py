"""shoal ps, status and stop, which talk to a server that is running."""

import json
import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from itertools import islice
from typing import Annotated, Any

import httpx2
from rich.columns import Columns
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.table import Table
from rich.text import Text
from typer import Option

from shoal._errors import ShoalError
from shoal._host import format_bytes, format_link
from shoal._local_server import LocalServer
from shoal.cli import print_json, print_table
from shoal.cli.flags import JsonFlag, ModelArgument
from shoal.cli.served import wanted

Host = Annotated[str | None, Option(envvar="SHOAL_HOST", help="The server's address.  [default: your own server]")]
Port = Annotated[int | None, Option(envvar="SHOAL_PORT", min=1, max=65535, help="Its HTTP port.  [default: 8080]")]
ApiKey = Annotated[str | None, Option(envvar="SHOAL_API_KEY", help="Its key, if it has one.")]
_HEADINGS = ("NAME", "FORMAT", "MEMORY", "CONTEXT", "RUNNING", "WAITING", "UNLOADS IN", "ALIASES")
_COLOURS = {"idle": "dim", "fetching": "yellow", "loading": "yellow", "computing": "green"}


def _read_objects(
    host: str | None, port: int | None, key: str | None, path: str, field: str
) -> Iterator[dict[str, Any]]:
    """A JSON response, or each event in a stream. One that lacks `field` is not Shoal's."""
    if not (host or port or key) and (own := next(LocalServer.running(), None)):
        yield from own.events(path)
        raise ShoalError(f"the server at {own.url} has stopped")
    host, port = host or "127.0.0.1", port or 8080
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    key = "".join(filter(str.isprintable, key or ""))  # the client's error for a bad header would print the key
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    try:
        with httpx2.stream("GET", url + path, headers=headers, timeout=10, trust_env=False) as response:
            if not response.is_success:
                advice = "give its key with --api-key" if response.status_code == 401 else "check --host and --port"
                raise ShoalError(f"the server at {url} answered {response.status_code}; {advice}")
            for line in filter(str.strip, response.iter_lines()):
                body = json.loads(line.removeprefix("data: "))
                yield {field: body[field]} | body
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, LookupError, TypeError) as error:
        raise ShoalError(f"no Shoal server answers at {url} ({error}); check --host and --port") from None
    raise ShoalError(f"the server at {url} has stopped")


def stop(model: ModelArgument) -> None:
    """Unload a model from your server, as soon as no request uses it. The server goes on."""
    answers = []
    for server in LocalServer.running():
        with suppress(ShoalError):
            answers.append(server.ask("/local/unload", wanted(model)))
    if not answers:
        raise ShoalError(f"no server of yours has {model} loaded; see `shoal ps`")
    for each in answers:
        print(
            f"{each['name']} {'unloads when its requests have ended' if each['is_in_use'] else 'is unloaded'}",
            file=sys.stderr,
        )


def ps(host: Host = None, port: Port = None, api_key: ApiKey = None, as_json: JsonFlag = False) -> None:
    """List the models that a server has loaded."""
    models = next(_read_objects(host, port, api_key, "/api/ps", "models"))["models"]
    if as_json:
        return print_json(models)
    try:
        rows = [["".join(filter(str.isprintable, str(cell))) for cell in _row(model)] for model in models]
    except (LookupError, TypeError):
        raise ShoalError(f"the server on port {port or 8080} is not Shoal, or is an older one; check --port") from None
    print_table([_HEADINGS, *rows])


def _row(model: dict[str, Any]) -> tuple[object, ...]:
    return (
        model["name"],
        model["details"]["quantization_level"],
        format_bytes(model["memory"]),
        model["context_length"],
        model["running"],
        model["waiting"],
        "never" if model["expires_in"] is None else timedelta(seconds=math.ceil(model["expires_in"])),
        ", ".join(model["aliases"]),
    )


def status(
    host: Host = None,
    port: Port = None,
    api_key: ApiKey = None,
    watch: Annotated[bool, Option("--watch", help="Keep the display up to date until Ctrl-C.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Draw a server's nodes, the layers that each runs, their links, and each split's predicted speed.

    \b
    shoal status --watch
    """
    if as_json:  # with --watch, a line for each change
        clusters = _read_objects(host, port, api_key, "/cluster/events" if watch else "/cluster", "nodes")
        with suppress(KeyboardInterrupt):
            for cluster in islice(clusters, None if watch else 1):
                print_json(cluster)
        return None
    if not watch:
        return Console().print(_draw(next(_read_objects(host, port, api_key, "/cluster", "nodes"))))
    with suppress(KeyboardInterrupt), Live(auto_refresh=False) as live:
        for cluster in _read_objects(host, port, api_key, "/cluster/events", "nodes"):
            live.update(_draw(cluster), refresh=True)


def _draw(cluster: dict[str, Any]) -> RenderableType:
    def text(value: str, style: str = "") -> Text:
        return Text("".join(filter(lambda letter: letter.isprintable() or letter == "\n", value)), style)

    def box(node: dict[str, Any], stage: dict[str, Any] | None) -> Panel:
        activity = (stage or node)["activity"]
        backend = "cpu" if node["backend"] == "cpu" else f"{node['backend']} on {node['device']}"
        lines = [
            f"{node['name']}{' (head)' if node['is_head'] else ''}",
            f"{backend}, {node['threads']} thread{'' if node['threads'] == 1 else 's'}",
            f"{format_bytes(node['memory_used'])} of {format_bytes(node['memory'])}",
        ]
        if node.get("memory_bandwidth"):
            lines.append(f"{node['speed'] / 1e9:,.0f} G products/s, {node['memory_bandwidth'] / 1e9:,.1f} GB/s")
        if stage:
            part = f"{stage['share']:.0%} of " if _is_rank(stage) else ""
            lines.append(f"{part}layers {stage['layers'][0]}-{stage['layers'][1] - 1} of {stage['model_layers']}")
            if activity == "fetching":
                activity += f" {stage['download_done'] / max(stage['download_total'], 1):.0%}"
            elif stage["steps"]:
                activity += f", {stage['step_seconds'] * 1e3:.0f} ms a step"
        colour = _COLOURS.get((stage or node)["activity"], "")
        return Panel(text("\n".join([*lines, activity])), title=text(node["address"]), border_style=colour)

    def predictions(placement: dict[str, Any]) -> Table:
        table = Table("tokens a second, predicted", box=None, pad_edge=False)
        for heading in ("nodes", "one request", "under load"):
            table.add_column(heading, justify="right")
        for each in placement["predictions"]:
            name = text(each["split"] + (" (in use)" if each["split"] == placement["split"] else ""))
            table.add_row(name, str(len(each["nodes"])), f"{each['one_request']:,.1f}", f"{each['under_load']:,.1f}")
        return table

    nodes = cluster["nodes"]
    chains: dict[tuple[str, int], list[tuple[dict[str, Any], dict[str, Any]]]] = {}
    for node in nodes:
        for stage in node["stages"]:
            chains.setdefault((stage["model"], stage["chain"]), []).append((node, stage))
    parts: list[RenderableType] = [text(f"{len(nodes)} node{'' if len(nodes) == 1 else 's'}")]
    for (model, _), stages in sorted(chains.items()):
        boxes = [box(*each) for each in sorted(stages, key=lambda each: (each[1]["layers"], each[1].get("rank") or 0))]
        joint = Text("\n\n\n" + ("+" if _is_rank(stages[0][1]) else "→"))
        parts += [text(model, "bold"), Columns([part for each in boxes for part in (joint, each)][1:])]
    if unused := [box(node, None) for node in nodes if not node["stages"]]:
        parts += [text("no model", "bold"), Columns(unused)]
    addresses = {node["id"]: node["address"] for node in nodes}
    if links := [_describe_link(link, addresses) for link in cluster.get("links", ())]:
        parts += [text("links", "bold"), text("\n".join(links))]
    for placement in cluster.get("placements", ()):
        parts += [text(f"split of {placement['model']}", "bold"), text(placement["reason"]), predictions(placement)]
    return Group(*parts)


def _is_rank(stage: dict[str, Any]) -> bool:
    return stage.get("rank") is not None


def _describe_link(link: dict[str, Any], addresses: dict[str, str]) -> str:
    measured = "down" if link["delay"] is None else format_link(link["delay"], link["bandwidth"])
    return f"{' - '.join(addresses[node] for node in link['nodes'])}: {measured}"
