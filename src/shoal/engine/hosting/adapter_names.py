"""The names under which a server offers its models' LoRA adapters."""

from collections.abc import Iterable

from shoal._errors import ShoalError
from shoal.engine.hosting.loading import LoadOptions
from shoal.engine.hosting.names import ModelNames


def adapter_bases(names: ModelNames, options: LoadOptions) -> dict[str, str]:
    """The model of each adapter."""
    if options.adapters and not names.served:
        raise ShoalError("--lora applies to the first model that is named; name one")
    bases: dict[str, str] = {}
    for model in names.served:
        for name in names.options(model).adapters:
            if find_adapter(name, [*names.served, *names.aliases, *bases]):
                raise ShoalError(f"an adapter is named {name}, as a model or another adapter is; rename it")
            bases[name] = model
    return bases


def find_adapter(name: str | None, known: Iterable[str]) -> str | None:
    """In any case, and with or without Ollama's tag."""
    wanted = (name or "").casefold().removesuffix(":latest")
    return next((each for each in known if each.casefold().removesuffix(":latest") == wanted), None)
