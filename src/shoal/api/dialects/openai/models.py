"""/v1/models"""

from typing import Any

from shoal.api.service import ServiceDep, new_router
from shoal.engine.hosting import catalog
from shoal.engine.hosting.registry import Registry
from shoal.engine.loaded_model import ModelCard

router = new_router()


@router.get("/v1/models")
@router.get("/models", include_in_schema=False)
def list_models(service: ServiceDep) -> dict[str, Any]:
    return {"object": "list", "data": [_model(service.registry, *item) for item in service.registry.cards().items()]}


@router.get("/v1/models/{name:path}")
def get_model(name: str, service: ServiceDep) -> dict[str, Any]:
    name = service.registry.resolve(name)
    return _model(service.registry, name, catalog.describe(service.registry.downloaded_path(name)))


def _model(registry: Registry, name: str, card: ModelCard) -> dict[str, Any]:
    real_name = (registry.names.aliases | registry.adapters).get(name, name)
    context = next((each.model.ctx_size for each in registry.runners() if each.name == real_name), card.spec.context)
    return {"id": name, "object": "model", "created": int(card.modified), "owned_by": "shoal", "max_model_len": context}
