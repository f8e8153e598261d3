"""Finds the model that `--draft` names, checks it against its target, and opens it on the target's threads."""

from dataclasses import dataclass

from shoal._errors import RequestError
from shoal.backends.common.sizing import Capacity, Sizing, pages_for
from shoal.backends.contract import Executors
from shoal.backends.local import LocalExecutor
from shoal.backends.runtime import Runtime
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.engine.hosting.fitting import all_free_memory, fit
from shoal.engine.scheduling.draft_model import CONTEXT, SLOTS, STEP_TOKENS
from shoal.models.spec import Model
from shoal.text.tokenizers.tokenizer import read_vocabulary
from shoal.text.tokenizers.vocabulary import Vocabulary

_COMPARED_TOKENS = 4096


@dataclass(frozen=True)
class DraftModel:
    executor: LocalExecutor
    vocabulary: int  # the ids that both models have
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


def open_draft(name: str, draft: Model, target: Model, runtime: Runtime, beside: Executors) -> DraftModel:
    sizing = Sizing(CONTEXT, CONTEXT, SLOTS * CONTEXT, SLOTS, STEP_TOKENS)
    page_size = fit(f"--draft {name}", draft, sizing, runtime, all_free_memory).page_size
    capacity = Capacity(SLOTS * pages_for(CONTEXT), CONTEXT, STEP_TOKENS, page_size, SLOTS, window_limit=0)
    shared = beside.stage if isinstance(beside, LocalExecutor) else None
    executor = LocalExecutor(runtime.open(draft, range(draft.spec.layers), capacity, shared), draft.spec.vocabulary)
    return DraftModel(executor, min(draft.spec.vocabulary, target.spec.vocabulary), runtime.prepare(draft).weights)
