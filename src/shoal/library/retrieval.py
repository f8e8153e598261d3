"""Embeddings and reranking, by the same rules as the server's endpoints. This is slow to import."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from shoal.checkpoints.blocks import Floats
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.request import Request, check_purpose
from shoal.engine.results import Result
from shoal.library.arguments import in_slices
from shoal.models.spec import PooledEmbedding
from shoal.service.bodies import validated
from shoal.service.dialects.embeddings import VectorFields
from shoal.service.dialects.rerank import Rerank

log = logging.getLogger(__name__)

Run = Callable[[Request], list[Result]]


def embed(model: LoadedModel, run: Run, texts: list[str], **fields: Any) -> Floats:
    """Returns [texts, dimensions]."""
    check_purpose(model, "embed")
    body, pool = validated(fields, VectorFields), model.card.spec.readout
    assert isinstance(pool, PooledEmbedding)
    body.check(pool)

    def vectors(some: list[str]) -> list[Floats]:
        return list(map(body.vector, run(body.request(model, some))))

    return np.array(in_slices(vectors, texts), np.float32).reshape(len(texts), body.dimensions or pool.dimensions)


def rerank(model: LoadedModel, run: Run, documents: list[str], **fields: Any) -> list[tuple[int, float]]:
    check_purpose(model, "rerank")
    body = validated(fields, Rerank)

    def scores(some: list[str]) -> list[float]:
        part = body.model_copy(update={"texts": some})
        request = part.build(model)
        if part.cut:
            log.warning(
                "%d of %d documents were cut to fit the model's %d tokens", len(part.cut), len(some), model.ctx_size
            )
        return list(map(Rerank.score, run(request)))

    return sorted(enumerate(in_slices(scores, documents)), key=lambda pair: -pair[1])[: body.top_n]
