"""The CPU back end runs every model, and holds the weights in their stored size."""

from shoal.backends.common.preparation import Preparation
from shoal.backends.common.sizing import PAGE
from shoal.models.spec import Model


def prepare(model: Model, device: str) -> Preparation:
    return Preparation(model.size, page_size=PAGE)
