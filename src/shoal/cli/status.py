"""shoal status"""

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from shoal._host import format_bytes
from shoal.cli.client import ApiKey, Host, Port, read_lists

if TYPE_CHECKING:
    from rich.console import RenderableType

_COLOURS = {"idle": "dim", "fetching": "yellow", "loading": "yellow", "computing": "green"}


def status(
    host: Host = "127.0.0.1",
    port: Port = 8080,
    api_key: ApiKey = None,
    watch: Annotated[bool, Option("--watch", help="Keep the display up to date until Ctrl-C.")] = False,
) -> None:
    """Draw a server's nodes, and the layers that each runs.

    \b
    shoal status --watch
    """
    from rich.console import Console
    from rich.live import Live

    if not watch:
        return Console().print(_draw(next(read_lists(host, port, api_key, "/cluster", "nodes"))))
    with suppress(KeyboardInterrupt), Live(auto_refresh=False) as live:
        for nodes in read_lists(host, port, api_key, "/cluster/events", "nodes"):
            live.update(_draw(nodes), refresh=True)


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
