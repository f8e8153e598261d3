"""Opens the drafter that a `LoadPlan` names."""

import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import cast

from shoal._errors import OutOfMemoryError, RequestError, first_line
from shoal._host import format_bytes
from shoal.backends.common.sizing import PAGE
from shoal.backends.contract import ClusterExecutors, Executors
from shoal.backends.local import LocalExecutor
from shoal.checkpoints.remote import hub
from shoal.cluster.data.transfer import stored_tensors
from shoal.engine.plan import DRAFT_CAPACITY, DraftPlan, LoadPlan, plan_draft
from shoal.engine.scheduling.draft_head import MtpDrafter
from shoal.engine.scheduling.draft_model import ModelDrafter
from shoal.engine.scheduling.drafts import Drafter, TextDrafter
from shoal.models.spec import Model
from shoal.text.tokenizers.tokenizer import read_vocabulary
from shoal.text.tokenizers.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_COMPARED_TOKENS = 4096  # of a draft model's vocabulary and its target's


def checked_draft(plan: LoadPlan, draft: DraftPlan, vocabulary: Vocabulary) -> DraftPlan:
    """Download the draft model, if it has its target's vocabulary."""
    assert draft.files
    own = read_vocabulary(draft.files.open())
    # Models of one family may differ in a few added tokens.
    smaller, larger = sorted((own.size, vocabulary.size))
    compared = range(0, smaller, max(1, smaller // _COMPARED_TOKENS))
    if smaller < 0.95 * larger or sum(own.piece(i) != vocabulary.piece(i) for i in compared) > len(compared) // 20:
        raise RequestError(
            f"`draft` {plan.options.draft} has another vocabulary than its target; "
            "use a smaller model of the same family",
            "draft",
        )
    return draft if draft.files.is_complete else plan_draft(draft.files.download(), plan.runtime, plan.options)


def open_drafter(plan: LoadPlan, executors: Executors, opened: ExitStack) -> tuple[Drafter, int]:
    """Returns the drafter, and the bytes that it takes."""
    target = plan.model

    def open_executor(model: Model) -> LocalExecutor:
        capacity = replace(DRAFT_CAPACITY, page_size=plan.runtime.requirements(model).page_size or PAGE)
        shared = executors.stage if isinstance(executors, LocalExecutor) else None
        stage = plan.runtime.open(model, range(model.spec.layers), capacity, shared)
        return opened.enter_context(closing(LocalExecutor(stage, model.spec.vocabulary)))

    if draft := plan.draft:
        vocabulary = min(draft.model.spec.vocabulary, target.spec.vocabulary)
        return ModelDrafter(open_executor(draft.model), vocabulary), draft.size
    if (head := plan.mtp_head) and plan.uses_mtp_head:
        assert target.final_norm and head.model.final_norm
        try:
            if plan.on_cluster and not cast(ClusterExecutors, executors).reserve_on_head(head.size):
                raise OutOfMemoryError(f"it needs {format_bytes(head.size)}, which the cluster's head can't spare")
            for tensor in [*stored_tensors(head.model), *target.final_norm.weight.file_tensors()]:
                hub.ensure_downloaded(tensor.path)
            executor = open_executor(head.model)
        except Exception as error:  # the model runs without it
            log.warning("the MTP head is left out, since %s", first_line(error))
        else:
            vocabulary = head.model.spec.vocabulary
            return MtpDrafter(executor, vocabulary, target.final_norm, head.model.final_norm), head.size
    return TextDrafter() if plan.options.drafts else Drafter(), 0
