"""The connections among the ranks of a tensor group."""

import time
from collections.abc import Mapping, Sequence

from shoal._errors import ShoalError
from shoal.cluster.data.channel.compiled_gather import PART, CompiledGather
from shoal.cluster.data.channel.connection import Connection, LinkError, frame_of, wait, yield_core

_END = b"e"  # a frame's first byte, in place of `PART`. It is followed by the rank's error, if it had one.
_SPIN_SECONDS = 0.002  # waking from sleep takes longer than a gather


class Mesh:
    """A `CompiledCollective` that keeps its ranks in step, even if one fails between two gathers.

    Each sends an end after every step's last part. A gather that meets one fails, and `end_step` skips to them all.
    """

    def __init__(self, rank: int, peers: Mapping[int, Connection]) -> None:
        self._rank, self._peers = rank, peers
        self._ended: dict[int, str] = {}  # the ranks that have left this step, with their errors
        self._compiled = CompiledGather(rank, peers)
        self.attempt = self._compiled.attempt

    def all_gather(self, parts: Sequence[memoryview]) -> None:
        sent = self._compiled.take_over(parts)
        if not self._ended:
            self._exchange(frame_of(PART, parts[self._rank]), parts, sent)
        for rank, error in self._ended.items():
            raise ShoalError(error or f"rank {rank} ended its step early")
        self._compiled.allow()

    def end_step(self, error: str = "") -> None:
        """Every rank calls this after each step, and it returns once all have."""
        self._exchange(frame_of(_END, error.encode(errors="replace")), None, {})
        self._ended.clear()
        self._compiled.allow()

    def _exchange(self, frame: memoryview, parts: Sequence[memoryview] | None, sent: Mapping[int, int]) -> None:
        """Send a frame to all, but for the bytes already `sent`, and take each one's part, or with no `parts` its end.

        Writes and reads alternate, since a rank that only wrote would wait for ever on another that does the same.
        """
        peers, rank, sleep_at = self._peers, self._rank, 0.0
        unsent = {each: frame[sent.get(each, 0) :] for each in peers}
        awaited = [each for each in peers if each not in self._ended]
        try:
            while True:
                for rank in tuple(unsent):
                    if rest := peers[rank].write(unsent.pop(rank)):
                        unsent[rank] = rest
                for rank in tuple(awaited):
                    if self._take(rank, parts):
                        awaited.remove(rank)
                if not (unsent or awaited):
                    return
                sleep_at = sleep_at or time.perf_counter() + _SPIN_SECONDS
                if parts and time.perf_counter() < sleep_at:
                    yield_core()
                else:
                    wait([peers[each] for each in awaited], [peers[each] for each in unsent])
        except OSError as error:
            raise LinkError(rank, str(error)) from None

    def _take(self, rank: int, parts: Sequence[memoryview] | None) -> bool:
        while (data := self._peers[rank].read()) is not None:
            if data[:1] == _END:
                self._ended[rank] = str(data[1:], "utf-8")
                return True
            if parts:
                parts[rank][:] = data[1:]
                return True
        return False
