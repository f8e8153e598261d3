"""/api/tags, /api/show, /api/ps and /api/version"""

import hashlib
import math
from datetime import UTC, datetime, timedelta
from typing import Any

from pydantic import AliasChoices, Field

from shoal.api.dialects.fields import Body
from shoal.api.service import ServiceDep, new_router
from shoal.checkpoints.locate import open_checkpoint
from shoal.engine.hosting import catalog
from shoal.engine.hosting.registry import Registry
from shoal.engine.hosting.runner import Runner
from shoal.engine.loaded_model import ModelCard
from shoal.models.readouts import Pool
from shoal.text.chat.efforts import can_think
from shoal.text.infill import can_infill
from shoal.text.tokenizers.tokenizer import read_vocabulary

router = new_router()

# Clients compare this with the Ollama release that brought a feature, so it is Ollama's number and not Shoal's.
_OLLAMA_VERSION = "0.13.0"
_NEVER = datetime(2318, 1, 1, tzinfo=UTC)  # for a model with no idle timeout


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
    return {"models": [_loaded_model(service.registry, runner) for runner in service.registry.runners()]}


@router.post("/api/show")
def show(body: Show, service: ServiceDep) -> dict[str, Any]:
    name = service.registry.resolve(body.model)
    path = service.registry.downloaded_path(name)
    card, template = catalog.describe(path), service.registry.names.options(name).chat_template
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


def _loaded_model(registry: Registry, runner: Runner) -> dict[str, Any]:
    model, stats, left = runner.model, runner.stats, registry.seconds_left(runner.name)
    return _model(runner.name, model.card) | {
        "expires_at": _NEVER if left == math.inf else datetime.now(UTC) + timedelta(seconds=left),
        "size_vram": 0,
        "context_length": model.ctx_size,
        # The rest are Shoal's own, for `shoal ps`.
        "aliases": [alias for alias, name in registry.names.aliases.items() if name == runner.name],
        "memory": model.weight_bytes + model.cache_bytes(stats.touched),
        "running": stats.running,
        "waiting": stats.waiting,
        "expires_in": None if left == math.inf else left,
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
