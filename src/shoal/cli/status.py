"""shoal status"""

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from shoal._host import format_bytes, format_link
from shoal.cli.client import ApiKey, Host, Port, read_objects

if TYPE_CHECKING:
    from rich.console import RenderableType

_COLOURS = {"idle": "dim", "fetching": "yellow", "loading": "yellow", "computing": "green"}


def status(
    host: Host = "127.0.0.1",
    port: Port = 8080,
    api_key: ApiKey = None,
    watch: Annotated[bool, Option("--watch", help="Keep the display up to date until Ctrl-C.")] = False,
) -> None:
    """Draw a server's nodes, the layers that each runs, their links, and each split's predicted speed.

    \b
    shoal status --watch
    """
    from rich.console import Console
    from rich.live import Live

    if not watch:
        return Console().print(_draw(next(read_objects(host, port, api_key, "/cluster", "nodes"))))
    with suppress(KeyboardInterrupt), Live(auto_refresh=False) as live:
        for cluster in read_objects(host, port, api_key, "/cluster/events", "nodes"):
            live.update(_draw(cluster), refresh=True)


def _draw(cluster: dict[str, Any]) -> "RenderableType":
    from rich.columns import Columns
    from rich.console import Group
    from rich.panel import Panel
    from rich.table import Table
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
            name = text(each["split"] + " (in use)" * (each["split"] == placement["split"]))
            table.add_row(name, str(len(each["nodes"])), f"{each['one_request']:,.1f}", f"{each['under_load']:,.1f}")
        return table

    nodes = cluster["nodes"]
    chains: dict[tuple[str, int], list[tuple[dict[str, Any], dict[str, Any]]]] = {}
    for node in nodes:
        for stage in node["stages"]:
            chains.setdefault((stage["model"], stage["chain"]), []).append((node, stage))
    parts: list[RenderableType] = [text(f"{len(nodes)} node{'s' * (len(nodes) != 1)}")]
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
