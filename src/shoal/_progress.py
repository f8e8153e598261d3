"""Work on many bytes: a bar on a terminal or a line now and then in a log, and threads that stop when told to."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Self, TypeVar

from tqdm import tqdm

from shoal._host import format_bytes

log = logging.getLogger(__name__)

_Item = TypeVar("_Item")

_BAR_DELAY_SECONDS = 1  # quicker work shows nothing
_LOG_SECONDS = 30

tqdm.set_lock(threading.RLock())  # its own lock is a semaphore, which starts a helper process on macOS


class ByteProgress:
    """The progress of a download or a load. Any thread may advance it."""

    def __init__(self, label: str, total: int, done: int = 0, *, bar: bool = True) -> None:
        self.label, self.total, self.done = label, total, done
        self._lock, self._logged_at = threading.Lock(), time.monotonic()
        self._bar = tqdm(
            desc=label,
            total=total,
            initial=done,
            unit="B",
            unit_scale=True,
            leave=False,
            delay=_BAR_DELAY_SECONDS,
            disable=None if bar else True,  # None asks whether stderr is a terminal
        )

    def advance(self, size: int) -> None:
        with self._lock:
            self.done += size
            self._bar.update(size)
            if self._bar.disable and (now := time.monotonic()) - self._logged_at > _LOG_SECONDS:
                self._logged_at = now
                log.info("%s: %s of %s", self.label, format_bytes(self.done), format_bytes(self.total))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()


def run_in_threads(function: Callable[[_Item], object], items: Iterable[_Item], threads: int, name: str) -> None:
    """Call `function` on each item. After an error or an interrupt, no further item starts.

    A `ThreadPoolExecutor` would hold a future for every item, and finish them all before the process could exit.
    """
    pending, lock, errors = iter(items), threading.Lock(), list[BaseException]()

    def work() -> None:
        try:
            while not errors:
                with lock:
                    taken = list(islice(pending, 1))
                if not taken:
                    return
                function(taken[0])
        except BaseException as error:
            errors.append(error)

    workers = [threading.Thread(target=work, name=name, daemon=True) for _ in range(threads)]
    try:
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    except BaseException as error:
        errors.insert(0, error)
    if errors:
        raise errors[0]
