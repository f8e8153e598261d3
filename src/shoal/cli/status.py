"""shoal status"""

import json
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import suppress
from http.client import HTTPException
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from shoal._errors import ShoalError
from shoal._host import format_bytes

if TYPE_CHECKING:
    from rich.console import RenderableType

_COLOURS = {"idle": "dim", "fetching": "yellow", "loading": "yellow", "computing": "green"}


def status(
    host: Annotated[str, Option(help="The server's address.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535, help="Its HTTP port.")] = 8080,
    api_key: Annotated[str | None, Option(envvar="SHOAL_API_KEY", help="Its key, if it has one.")] = None,
    watch: Annotated[bool, Option("--watch", help="Keep the display up to date until Ctrl-C.")] = False,
) -> None:
    """Draw a server's nodes, and the layers that each runs.

    \b
    shoal status --watch
    """
    from rich.console import Console
    from rich.live import Live

    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    if not watch:
        return Console().print(_draw(next(_read_nodes(url, "/cluster", api_key))))
    with suppress(KeyboardInterrupt), Live(auto_refresh=False) as live:
        for nodes in _read_nodes(url, "/cluster/events", api_key):
            live.update(_draw(nodes), refresh=True)


def _read_nodes(url: str, path: str, key: str | None) -> Iterator[list[dict[str, Any]]]:
    try:
        request = urllib.request.Request(url + path, headers={"Authorization": f"Bearer {key}"} if key else {})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=10) as response:
            for line in filter(bytes.strip, response):
                yield json.loads(line.removeprefix(b"data: "))["nodes"]
        raise ShoalError(f"the server at {url} has stopped")
    except urllib.error.HTTPError as error:
        advice = "give its key with --api-key" if error.code == 401 else "check --host and --port"
        raise ShoalError(f"the server at {url} answered {error.code}; {advice}") from None
    except (OSError, ValueError, LookupError, TypeError, HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise ShoalError(f"no Shoal server answers at {url} ({reason}); check --host and --port") from None


def _draw(nodes: list[dict[str, Any]]) -> "RenderableType":
    from rich.columns import Columns
    from rich.console import Group
    from rich.panel import Panel
    from rich.text import Text

    def text(value: str, style: str = "") -> Text:
        return Text("".join(filter(lambda letter: letter.isprintable() or letter == "\n", value)), style)

    def box(node: dict[str, Any], stage: dict[str, Any] | None) -> Panel:
        activity = (stage or node)["activity"]
        backend = "cpu" if node["backend"] == "cpu" else f"{node['backend']} on {node['device']}"
        lines = [
            f"{node['name']}{' (head)' * node['is_head']}",
            f"{backend}, {node['threads']} thread{'s' * (node['threads'] > 1)}",
            f"{format_bytes(node['memory_used'])} of {format_bytes(node['memory'])}",
        ]
        if stage:
            lines.append(f"layers {stage['layers'][0]}-{stage['layers'][1] - 1} of {stage['model_layers']}")
            if activity == "fetching":
                activity += f" {stage['download_done'] / max(stage['download_total'], 1):.0%}"
            elif stage["steps"]:
                activity += f", {stage['step_seconds'] * 1e3:.0f} ms a step"
        colour = _COLOURS.get((stage or node)["activity"], "")
        return Panel(text("\n".join([*lines, activity])), title=text(node["address"]), border_style=colour)

    chains: dict[tuple[str, int], list[tuple[dict[str, Any], dict[str, Any]]]] = {}
    for node in nodes:
        for stage in node["stages"]:
            chains.setdefault((stage["model"], stage["chain"]), []).append((node, stage))
    parts: list[RenderableType] = [text(f"{len(nodes)} node{'s' * (len(nodes) != 1)}")]
    for (model, _), stages in sorted(chains.items()):
        boxes = [box(*each) for each in sorted(stages, key=lambda each: each[1]["layers"])]
        parts += [text(model, "bold"), Columns([part for each in boxes for part in (Text("\n\n\n→"), each)][1:])]
    if unused := [box(node, None) for node in nodes if not node["stages"]]:
        parts += [text("no model", "bold"), Columns(unused)]
    return Group(*parts)
