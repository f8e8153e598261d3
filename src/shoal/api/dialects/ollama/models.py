"""/api/tags, /api/show, /api/ps and /api/version"""

import hashlib
from datetime import UTC, datetime
from typing import Any

from pydantic import AliasChoices, Field

from shoal.api.dialects.fields import Body
from shoal.api.service import ServiceDep, new_router
from shoal.checkpoints.locate import open_checkpoint
from shoal.engine.hosting import catalog
from shoal.engine.loaded_model import ModelCard
from shoal.models.readouts import Pool
from shoal.text.chat.efforts import can_think
from shoal.text.infill import can_infill
from shoal.text.tokenizers.tokenizer import read_vocabulary

router = new_router()

# Clients compare this with the Ollama release that brought a feature, so it is Ollama's number and not Shoal's.
_OLLAMA_VERSION = "0.13.0"
_NEVER = datetime(2318, 1, 1, tzinfo=UTC)  # a model stays loaded until memory runs short


class Show(Body):
    model: str | None = Field(default=None, validation_alias=AliasChoices("model", "name"))


@router.get("/api/version")
async def version() -> dict[str, str]:
    return {"version": _OLLAMA_VERSION}


@router.get("/api/tags")
def tags(service: ServiceDep) -> dict[str, Any]:
    return {"models": [_model(name, card) for name, card in service.registry.cards().items()]}


@router.get("/api/ps")
async def ps(service: ServiceDep) -> dict[str, Any]:
    resident = {"expires_at": _NEVER, "size_vram": 0}
    runners = service.registry.runners()
    return {"models": [_model(r.name, r.model.card) | resident | {"context_length": r.model.ctx_size} for r in runners]}


@router.post("/api/show")
def show(body: Show, service: ServiceDep) -> dict[str, Any]:
    path = service.registry.downloaded_path(service.registry.resolve(body.model))
    card, template = catalog.describe(path), service.registry.options.chat_template
    vocabulary = read_vocabulary(open_checkpoint(path))
    template = template or vocabulary.config.templates.get("default", "")
    spec = card.spec
    shape = {
        "context_length": spec.context,
        "embedding_length": spec.width,
        "block_count": spec.layers,
        "feed_forward_length": spec.mlp_width,
        "attention.head_count": spec.heads,
        "attention.head_count_kv": spec.kv_heads,
        "vocab_size": spec.vocabulary,
    }
    general = {"general.architecture": spec.architecture, "general.parameter_count": card.parameters}
    capabilities = {"completion": spec.generates, "tools": template, "thinking": can_think(template)}
    capabilities |= {"vision": bool(spec.pictures), "embedding": isinstance(spec.readout, Pool)}
    capabilities["insert"] = spec.generates and can_infill(vocabulary)
    return {
        "modelfile": "",
        "parameters": "",
        "template": template,
        "details": _details(card),
        "model_info": general | {f"{spec.architecture}.{key}": value for key, value in shape.items()},
        "capabilities": [name for name, has in capabilities.items() if has],
        "modified_at": datetime.fromtimestamp(card.modified, UTC),
    }


def _model(name: str, card: ModelCard) -> dict[str, Any]:
    return {
        "name": name,
        "model": name,
        "modified_at": datetime.fromtimestamp(card.modified, UTC),
        "size": card.size,
        # It tells models and their revisions apart; it is not a checksum of the weights.
        "digest": hashlib.sha256(f"{name} {card.modified}".encode()).hexdigest(),
        "details": _details(card),
    }


def _details(card: ModelCard) -> dict[str, Any]:
    return {
        "parent_model": "",
        "format": card.container,
        "family": card.spec.architecture,
        "families": [card.spec.architecture],
        "parameter_size": card.parameter_size,
        "quantization_level": card.format,
    }
