"""The interface between the scheduler, the executors and the back ends."""

from shoal.backends.contract.executors import (
    ClusterExecutors,
    DiskTier,
    Executor,
    ExecutorLostError,
    Executors,
    Watcher,
    steps_in_flight,
)
from shoal.backends.contract.layout import MAX_SAVES, SEGMENT, WINDOW_LOOKAHEAD, CacheEntry, CacheGroup, CacheLayout
from shoal.backends.contract.rows import (
    check_span,
    image_rows,
    position_rows,
    rope_coordinates,
    row_adapters,
    rows_read,
    visible_ends,
)
from shoal.backends.contract.spans import ImageRows, Logprob, Readout, SamplingParams, Span, SpanResult, StateUse
from shoal.backends.contract.stages import (
    LOGIT_ROWS,
    AdaptedStage,
    CopyingStage,
    KernelTasks,
    SamplingStage,
    Stage,
    ThreadedStage,
)

__all__ = [
    "LOGIT_ROWS",
    "MAX_SAVES",
    "SEGMENT",
    "WINDOW_LOOKAHEAD",
    "AdaptedStage",
    "CacheEntry",
    "CacheGroup",
    "CacheLayout",
    "ClusterExecutors",
    "CopyingStage",
    "DiskTier",
    "Executor",
    "ExecutorLostError",
    "Executors",
    "ImageRows",
    "KernelTasks",
    "Logprob",
    "Readout",
    "SamplingParams",
    "SamplingStage",
    "Span",
    "SpanResult",
    "Stage",
    "StateUse",
    "ThreadedStage",
    "Watcher",
    "check_span",
    "image_rows",
    "position_rows",
    "rope_coordinates",
    "row_adapters",
    "rows_read",
    "steps_in_flight",
    "visible_ends",
]
