"""Checks the model that `--draft` names, and opens it or a model's own MTP head in this process."""

import logging
from dataclasses import dataclass, replace
from typing import cast

from shoal._errors import OutOfMemoryError, RequestError, first_line
from shoal._host import format_bytes
from shoal.backends.common.sizing import Capacity, Sizing, pages_for, pool_sizes
from shoal.backends.contract import ClusterExecutors, Executors
from shoal.backends.local import LocalExecutor
from shoal.backends.runtime import Runtime
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.remote import hub
from shoal.cluster.data.transfer import stored_tensors
from shoal.engine.hosting.fitting import all_free_memory, fit
from shoal.engine.scheduling.draft_model import CONTEXT, KEPT, SLOTS, STEP_TOKENS, ModelDrafter
from shoal.engine.scheduling.mtp import MtpDrafter
from shoal.models.spec import Model
from shoal.text.tokenizers.tokenizer import read_vocabulary
from shoal.text.tokenizers.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_COMPARED_TOKENS = 4096
_CAPACITY = Capacity(SLOTS * pages_for(CONTEXT), CONTEXT, STEP_TOKENS, sequences=SLOTS, window_limit=0)


@dataclass(frozen=True)
class DraftModel:
    executor: LocalExecutor
    drafter: ModelDrafter
    weight_bytes: int


def check_draft(name: str, checkpoint: Checkpoint, draft: Model, target: Model, vocabulary: Vocabulary) -> None:
    if not (draft.spec.generates and target.spec.generates):
        raise RequestError(f"--draft {name} and its target must both be models that write text; leave it out", "draft")
    own = read_vocabulary(checkpoint)
    # Models of one family may differ in a few added tokens.
    smaller, larger = sorted((own.size, vocabulary.size))
    compared = range(0, smaller, max(1, smaller // _COMPARED_TOKENS))
    if smaller < 0.95 * larger or sum(own.piece(i) != vocabulary.piece(i) for i in compared) > len(compared) // 20:
        raise RequestError(
            f"--draft {name} has another vocabulary than its target; use a smaller model of the same family", "draft"
        )


def draft_bytes(draft: Model, runtime: Runtime) -> int:
    """Of the host's memory."""
    return 0 if runtime.device_memory() else runtime.prepare(draft).weights + _cache_bytes(draft, _CAPACITY)


def open_draft(name: str, draft: Model, target: Model, runtime: Runtime, beside: Executors) -> DraftModel:
    sizing = Sizing(CONTEXT, CONTEXT, SLOTS * CONTEXT, SLOTS, STEP_TOKENS)
    page_size = fit(f"--draft {name}", draft, sizing, runtime, all_free_memory).page_size
    capacity = replace(_CAPACITY, page_size=page_size)
    shared = beside.stage if isinstance(beside, LocalExecutor) else None
    executor = LocalExecutor(runtime.open(draft, range(draft.spec.layers), capacity, shared), draft.spec.vocabulary)
    drafter = ModelDrafter(executor, min(draft.spec.vocabulary, target.spec.vocabulary))
    return DraftModel(executor, drafter, runtime.prepare(draft).weights)


def open_mtp(head: Model, target: Model, capacity: Capacity, runtime: Runtime, beside: Executors) -> DraftModel | None:
    """None where the head can't be used. It gets only memory that the loaded target's KV pool will never need."""
    if not (target.final_norm and head.final_norm):
        return None
    shared = beside.stage if isinstance(beside, LocalExecutor) else None
    # Beside its target's stage, it shares the embedding and the output matrix. On a cluster's head it has its own.
    own = (
        runtime.prepare(replace(target, mtp=head)).weights - runtime.prepare(target).weights
        if shared
        else runtime.prepare(head).weights
    )
    needed = own + _cache_bytes(head, _CAPACITY) + SLOTS * KEPT * target.spec.width * 4
    try:
        if shared and needed > (spare := max(0, all_free_memory(needed) - _cache_bytes(target, capacity))):
            raise OutOfMemoryError(f"it needs {format_bytes(needed)}, and {format_bytes(spare)} is spare")
        if not (shared or cast(ClusterExecutors, beside).reserve_on_head(needed)):
            raise OutOfMemoryError(f"it needs {format_bytes(needed)}, which the cluster's head can't spare")
        for tensor in [*stored_tensors(head), *target.final_norm.weight.file_tensors()]:
            hub.ensure_downloaded(tensor.path)
        stage = runtime.open(head, range(head.spec.layers), _CAPACITY, shared)
    except Exception as error:  # the model runs without it
        log.warning("the MTP head is left out, since %s", first_line(error))
        return None
    executor = LocalExecutor(stage, head.spec.vocabulary)
    return DraftModel(executor, MtpDrafter(executor, head.spec.vocabulary, target.final_norm, head.final_norm), needed)


def _cache_bytes(model: Model, capacity: Capacity) -> int:
    return sum(entries * size for entries, size in pool_sizes(model, capacity, 1))
