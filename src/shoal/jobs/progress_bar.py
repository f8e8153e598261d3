"""Shows a job's progress: a bar on a terminal or in a notebook, and a line now and then in a log."""

import sys
import time
from collections import deque
from collections.abc import Iterator
from datetime import timedelta

from tqdm import tqdm

from shoal.jobs.job import Job
from shoal.jobs.run import JobUpdate

_LOG_SECONDS = 30
_RECENT_UPDATES = 40  # token rates are averaged over these, about ten seconds


def show_progress(job: Job, updates: Iterator[JobUpdate]) -> None:
    """Consume `updates`, which runs the job."""
    if not (runner := next((update.runner for update in updates if update.runner), None)):
        return
    before, stats, started_at = job.counts(), runner.stats, time.monotonic()
    done, answered, failed, logged_at = 0, 0, before.failed, started_at
    recent = deque([(started_at, stats.prompt_tokens, stats.generated_tokens)], _RECENT_UPDATES)
    is_drawn = sys.stderr.isatty() or "ipykernel" in sys.modules
    with tqdm(total=before.total, bar_format="{bar:20} {desc}", disable=not is_drawn) as bar:
        for results in (update.results for update in updates):
            done, failed = done + len(results), failed + sum(result.status != 200 for result in results)
            answered += sum(result.status != 0 for result in results)
            now, (window_start, prompt_tokens, generated_tokens) = time.monotonic(), recent[0]
            recent.append((now, stats.prompt_tokens, stats.generated_tokens))
            seconds, left = max(now - window_start, 1e-3), before.pending - done
            remaining = timedelta(seconds=round(left * (now - started_at) / answered)) if answered else "?"
            text = (
                f"{before.total - left:,}/{before.total:,} rows, {failed:,} failed; "
                f"tokens/s {(stats.prompt_tokens - prompt_tokens) / seconds:,.0f} in, "
                f"{(stats.generated_tokens - generated_tokens) / seconds:,.0f} out; {remaining} left"
            )
            if is_drawn:
                bar.n = before.total - left
                bar.set_description_str(text)
            elif now - logged_at > _LOG_SECONDS or not left:
                logged_at = now
                print(text, file=sys.stderr, flush=True)
