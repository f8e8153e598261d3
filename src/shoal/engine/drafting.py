"""Opens the drafter that a `LoadPlan` names."""

import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import cast

from shoal._errors import OutOfMemoryError, RequestError, first_line
from shoal._host import format_bytes
from shoal.backends.common.sizing import PAGE
from shoal.backends.contract import ClusterExecutors, Executors, Stage
from shoal.backends.draft_head import HeadExecutor
from shoal.backends.local import LocalExecutor
from shoal.checkpoints.remote import hub
from shoal.cluster.data.transfer import stored_tensors
from shoal.engine.plan import DRAFT_CAPACITY, DraftPlan, LoadPlan, plan_draft
from shoal.engine.scheduling.draft_head import HeadDrafter
from shoal.engine.scheduling.draft_model import SLOTS, ModelDrafter
from shoal.engine.scheduling.drafts import Drafter, TextDrafter
from shoal.models.spec import Model
from shoal.text.tokenizers.tokenizer import read_vocabulary
from shoal.text.tokenizers.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_COMPARED_TOKENS = 4096  # of a draft model's vocabulary and its target's


def checked_draft(plan: LoadPlan, draft: DraftPlan, vocabulary: Vocabulary) -> DraftPlan:
    """Download a draft model if it has its target's vocabulary, or a head, whose plan has checked its fit."""
    assert draft.files
    if not draft.model.draft_head:
        _check_vocabulary(plan, read_vocabulary(draft.files.open()), vocabulary)
    if draft.files.is_complete:
        return draft
    return plan_draft(draft.files.download(), plan.model, plan.runtime, plan.options, on_cluster=plan.on_cluster)


def _check_vocabulary(plan: LoadPlan, own: Vocabulary, target: Vocabulary) -> None:
    # Models of one family may differ in a few added tokens.
    smaller, larger = sorted((own.size, target.size))
    compared = range(0, smaller, max(1, smaller // _COMPARED_TOKENS))
    if smaller < 0.95 * larger or sum(own.piece(i) != target.piece(i) for i in compared) > len(compared) // 20:
        raise RequestError(
            f"`draft` {plan.options.draft} has another vocabulary than its target; "
            "use a smaller model of the same family",
            "draft",
        )


def open_drafter(plan: LoadPlan, executors: Executors, opened: ExitStack) -> tuple[Drafter, int]:
    """Returns the drafter, and the bytes that it takes."""
    shared = executors.stage if isinstance(executors, LocalExecutor) else None
    if draft := plan.draft:
        opener = _open_head if draft.model.draft_head else _open_model
        return opener(plan, draft.model, shared, opened), draft.size
    if (head := plan.mtp_head) and plan.uses_mtp_head:
        try:
            if plan.on_cluster and not cast(ClusterExecutors, executors).reserve_on_head(head.size):
                raise OutOfMemoryError(f"it needs {format_bytes(head.size)}, which the cluster's head can't spare")
            return _open_head(plan, head.model, shared, opened), head.size
        except Exception as error:  # the model runs without it
            log.warning("the MTP head is left out, since %s", first_line(error))
    return TextDrafter() if plan.options.drafts else Drafter(), 0


def _open_model(plan: LoadPlan, model: Model, shared: Stage | None, opened: ExitStack) -> Drafter:
    capacity = replace(DRAFT_CAPACITY, page_size=plan.runtime.requirements(model).page_size or PAGE)
    stage = plan.runtime.open(model, range(model.spec.layers), capacity, shared)
    executor = opened.enter_context(closing(LocalExecutor(stage, model.spec.vocabulary)))
    return ModelDrafter(executor, min(model.spec.vocabulary, plan.model.spec.vocabulary))


def _open_head(plan: LoadPlan, model: Model, shared: Stage | None, opened: ExitStack) -> Drafter:
    assert model.draft_head
    for tensor in stored_tensors(model):  # on a cluster, this process may lack those that are the target's too
        hub.ensure_downloaded(tensor.path)
    capacity = DRAFT_CAPACITY
    if model.draft_head.reads_target_kv:
        assert plan.capacity
        capacity = replace(plan.capacity, step_tokens=SLOTS)
    executor = opened.enter_context(closing(HeadExecutor(plan.runtime, model, capacity, shared)))
    return HeadDrafter(executor, model.spec.vocabulary)
