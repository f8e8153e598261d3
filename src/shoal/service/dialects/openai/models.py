"""/v1/models"""

from typing import Any

from shoal.catalog.listing import ModelCard, describe_model
from shoal.service.call import Call
from shoal.service.registry import Registry


def list_models(registry: Registry) -> dict[str, Any]:
    return {"object": "list", "data": [_model(registry, *item) for item in registry.cards().items()]}


def get_model(name: str, call: Call, registry: Registry) -> dict[str, Any]:
    name = registry.resolve(name, call.caller)
    return _model(registry, name, describe_model(registry.names.downloaded_path(name)))


def _model(registry: Registry, name: str, card: ModelCard) -> dict[str, Any]:
    real_name = (registry.names.aliases | registry.names.adapters).get(name, name)
    model = next((each.model for each in registry.runners() if each.name == real_name), None)
    entry = {"id": name, "object": "model", "created": int(card.modified), "owned_by": "shoal"}
    if not model:
        return entry | {"max_model_len": card.spec.context}
    provenance = model.provenance_with(name if name in model.adapters else None)
    return entry | {"max_model_len": model.ctx_size, "meta": provenance.fields()}
