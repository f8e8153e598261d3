"""What a back end's stage must do, and what it may do besides."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from shoal.backends.contract.layout import CacheLayout
from shoal.backends.contract.spans import SamplingParams, Span
from shoal.checkpoints.blocks import Bytes, Floats

LOGIT_ROWS = 64


class Stage(Protocol):
    """A range of layers with their weights and KV memory. It knows nothing of requests, and one thread uses it."""

    layout: CacheLayout

    def forward(self, spans: Sequence[Span], hidden: Floats | None) -> Floats:
        """[tokens, width], or from a decoder's last stage only the rows that are read.

        `hidden` is the previous stage's result, or the patches for a tower's first layer.
        """

    def logits(self, rows: Floats) -> Floats:
        """[rows, vocabulary] for at most `LOGIT_ROWS` rows. The next call may overwrite it."""

    def close(self) -> None: ...


class SamplingStage(Protocol):
    """A stage that samples on its device, since copying logits to the host is slow."""

    def sample(self, rows: Floats, params: Sequence[SamplingParams], quantiles: Sequence[float]) -> list[int]:
        """A token for each of at most `LOGIT_ROWS` rows of plain readouts, or -1 if its logits aren't finite."""


class AdaptedStage(Protocol):
    """A stage that runs LoRA adapters. No other is given a span that names one."""

    def logits(self, rows: Floats, adapters: Sequence[int | None] = ()) -> Floats:
        """With each row's adapter, or none at all."""


class KernelTasks(NamedTuple):
    """The addresses of a compiled kernel(arguments, first, last) and of its arguments."""

    kernel: int
    arguments: int
    tasks: int
    grain: int  # the fewest tasks that are worth giving to a thread


class ThreadedStage(Protocol):
    """A stage that lends its threads, so that sampling runs on all of them."""

    def run_kernels(self, calls: Sequence[KernelTasks]) -> None:
        """Each call starts when the one before has ended."""


class CopyingStage(Protocol):
    """A stage whose pages and state slots can be copied, between steps."""

    entry_bytes: Sequence[int]  # for each pool

    def copy_out(self, pool: int, index: int, data: Bytes) -> None:
        """Here and in `copy_in`, `data` may be longer than the entry."""

    def copy_in(self, pool: int, index: int, data: Bytes) -> None: ...
