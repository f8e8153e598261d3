"""A job's progress: a bar on a terminal or in a notebook, and a line now and then in a log."""

import time
from collections import deque
from collections.abc import Iterable
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from shoal.engine.stats import Stats
from shoal.jobs.storage.job_store import RowCounts, RowResult

_LOG_SECONDS = 30
_RECENT_GROUPS = 40  # token rates are averaged over these, about ten seconds


def show_progress(groups: Iterable[list[RowResult]], before: RowCounts, stats: Stats) -> None:
    """Consume `groups`, which runs the job. `before` has the counts from before this run."""
    # A notebook redraws a line as a terminal does, where Rich's own way would need ipywidgets.
    console = Console(stderr=True, force_jupyter=False, force_terminal=Console().is_jupyter or None)
    started_at = time.monotonic()
    done, failed, logged_at = 0, before.failed, started_at
    answered, pending = 0, before.pending
    recent = deque([(started_at, stats.prompt_tokens, stats.generated_tokens)], _RECENT_GROUPS)
    columns = BarColumn(20), TextColumn("{task.description}")
    with Progress(*columns, console=console, auto_refresh=False, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=before.total)
        for group in groups:
            done, failed = done + len(group), failed + sum(result.status != 200 for result in group)
            answered += sum(result.status != 0 for result in group)
            now, (window_start, prompt_tokens, generated_tokens) = time.monotonic(), recent[0]
            recent.append((now, stats.prompt_tokens, stats.generated_tokens))
            seconds, rows = max(now - window_start, 1e-3), before.total - pending + done
            remaining = timedelta(seconds=round((pending - done) * (now - started_at) / answered)) if answered else "?"
            text = (
                f"{rows:,}/{before.total:,} rows, {failed:,} failed; "
                f"tokens/s {(stats.prompt_tokens - prompt_tokens) / seconds:,.0f} in, "
                f"{(stats.generated_tokens - generated_tokens) / seconds:,.0f} out; {remaining} left"
            )
            bar.update(task, completed=rows, description=text, refresh=True)
            if not console.is_terminal and (now - logged_at > _LOG_SECONDS or done == pending):
                logged_at = now
                console.print(text, soft_wrap=True, highlight=False)
