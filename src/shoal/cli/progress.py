"""A job's progress: a bar on a terminal, and a line now and then in a log."""

import time
from collections import deque
from collections.abc import Iterable
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from shoal.engine.stats import Stats
from shoal.jobs.job_store import Counts, Outcome

_LOG_SECONDS = 30
_RECENT_GROUPS = 40  # ten seconds of them


def follow(groups: Iterable[list[Outcome]], before: Counts, stats: Stats) -> None:
    console, began = Console(stderr=True), time.monotonic()
    done, failed, logged_at = 0, before.failed, began
    answered, left = 0, before.total - before.completed - before.failed
    recent = deque([(began, stats.prompt_tokens, stats.generated_tokens)], _RECENT_GROUPS)
    columns = BarColumn(20), TextColumn("{task.description}")
    with Progress(*columns, console=console, auto_refresh=False, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=before.total)
        for group in groups:
            done, failed = done + len(group), failed + sum(outcome.status != 200 for outcome in group)
            answered += sum(outcome.status != 0 for outcome in group)
            now, (then, read, written) = time.monotonic(), recent[0]
            recent.append((now, stats.prompt_tokens, stats.generated_tokens))
            seconds, rows = max(now - then, 1e-3), before.total - left + done
            remaining = timedelta(seconds=round((left - done) * (now - began) / answered)) if answered else "?"
            text = (
                f"{rows:,}/{before.total:,} rows, {failed:,} failed; "
                f"tokens/s {(stats.prompt_tokens - read) / seconds:,.0f} in, "
                f"{(stats.generated_tokens - written) / seconds:,.0f} out; {remaining} left"
            )
            bar.update(task, completed=rows, description=text, refresh=True)
            if not console.is_terminal and (now - logged_at > _LOG_SECONDS or done == left):
                logged_at = now
                console.print(text, soft_wrap=True, highlight=False)
