"""/props, /slots and /tokenizer_info"""

from typing import Any

from shoal.api.service import ServiceDep, new_router
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.requests.request import DEFAULTS

router = new_router()


@router.get("/tokenizer_info")
async def tokenizer_info(service: ServiceDep, model: str | None = None) -> dict[str, Any]:
    return _tokenizer_fields((await service.load(model)).runner.model)


@router.get("/props")
async def props(service: ServiceDep, model: str | None = None) -> dict[str, Any]:
    runner = (await service.load(model)).runner
    loaded = runner.model
    params = DEFAULTS | dict(loaded.sampling_defaults) | {"seed": -1}
    params["n_predict"] = params.pop("max_tokens", -1)
    params["repeat_penalty"] = params.pop("repetition_penalty")
    return _tokenizer_fields(loaded) | {
        "default_generation_settings": {"n_ctx": loaded.ctx_size, "params": params},
        "total_slots": loaded.parallel,
        "model_alias": runner.name,
        "model_path": runner.name,  # the server's own paths stay private
        "modalities": {"vision": loaded.vocabulary.config.accepts_images, "audio": False},
    }


@router.get("/slots")
async def slots(service: ServiceDep, model: str | None = None) -> list[dict[str, Any]]:
    runner = (await service.load(model)).runner
    busy, loaded = runner.stats.running, runner.model
    return [{"id": slot, "n_ctx": loaded.ctx_size, "is_processing": slot < busy} for slot in range(loaded.parallel)]


def _tokenizer_fields(model: LoadedModel) -> dict[str, Any]:
    config = model.vocabulary.config
    names = {name: config.special_tokens.get(name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
    return {**names, "chat_template": config.templates.get("default", ""), "model_max_length": model.ctx_size}
