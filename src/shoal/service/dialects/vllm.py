"""vLLM's routes that change a running server: adapters, and the prefix cache."""

from pydantic import Field

from shoal.service.call import Call
from shoal.service.dialects.fields import Body
from shoal.service.registry import Registry


class NamedAdapter(Body):
    lora_name: str = Field(min_length=1, max_length=256, pattern=r"^\S([^\x00-\x1f]*\S)?$")


class AdapterToLoad(NamedAdapter):
    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = False  # it may replace an adapter of that name
    model: str | None = None  # its base; by default the server's first


async def load_lora_adapter(body: AdapterToLoad, call: Call, registry: Registry) -> str:
    call.caller.check_admin("load an adapter")
    path = await call.body.run(lambda: registry.adapters.locate(body.lora_path))
    runner = (await call.load(body.model or registry.names.adapters.get(body.lora_name))).runner
    await call.body.run(lambda: registry.adapters.add(runner, body.lora_name, path, replaces=body.load_inplace))
    return f"Success: LoRA adapter '{body.lora_name}' added successfully."


def unload_lora_adapter(body: NamedAdapter, call: Call, registry: Registry) -> str:
    call.caller.check_admin("unload an adapter")
    registry.adapters.remove(body.lora_name, registry.runners())
    return f"Success: LoRA adapter '{body.lora_name}' removed successfully."


def reset_prefix_cache(call: Call, registry: Registry) -> dict[str, bool]:
    call.caller.check_admin("reset the prefix cache")
    for runner in registry.runners():
        runner.reset_prefix_cache()
    return {"success": True}
