"""A checkpoint's multi-token prediction (MTP) head, as a small model that shares its target's embedding and head.

Given the target's hidden state at one position and the token that follows, it predicts the token after that.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from shoal.models.building.builder import Scope
from shoal.models.spec import Layer, Model, MtpInput


class MtpNames(NamedTuple):
    """In safetensors. The defaults are DeepSeek's."""

    embedding_norm: str = "enorm"
    hidden_norm: str = "hnorm"
    projection: str = "eh_proj"
    final_norm: str = "shared_head.norm"


_IN_GGUF = MtpNames("nextn.enorm", "nextn.hnorm", "nextn.eh_proj", "nextn.shared_head_norm")


def read_mtp(target: Model, scope: Scope, names: MtpNames, layers: Callable[[], Sequence[Layer]]) -> Model | None:
    """None if the checkpoint has no head. `layers` is called only if it has one."""
    names, width = _IN_GGUF if scope.builder.is_gguf else names, target.spec.width
    if not scope.has(names.projection):
        return None
    own = tuple(layers())
    return Model(
        spec=replace(target.spec, layers=len(own)),
        embedding=target.embedding,
        mtp_input=MtpInput(
            embedding_norm=scope.norm(names.embedding_norm),
            hidden_norm=scope.norm(names.hidden_norm),
            projection=scope.linear(names.projection, width, 2 * width),
        ),
        layers=own,
        final_norm=scope.norm(names.final_norm) if scope.has(names.final_norm) else target.final_norm,
        head=target.head,
    )
