"""What one stage sends to the next for each step."""

import pickle
from collections.abc import Sequence
from typing import Any, cast

from shoal.backends.contract import Span, SpanResult
from shoal.checkpoints.blocks import Floats

NodeActor = Any  # Ray's handle of a node's actor

# None into the first stage, hidden states between stages, and results out of the last. A stage that fails sends its
# error's text instead, which the later stages pass on.
Payload = None | Floats | list[SpanResult] | str


def pack_step(chain_id: int, step_id: int, spans: Sequence[Span], payload: Payload) -> bytes:
    """Ray passes bytes as they are, which is several times quicker than its own serialisation."""
    return pickle.dumps((chain_id, step_id, spans, payload), pickle.HIGHEST_PROTOCOL)


def unpack_step(message: bytes) -> tuple[int, int, Sequence[Span], Payload]:
    return cast(tuple[int, int, Sequence[Span], Payload], pickle.loads(message))
