"""shoal ps"""

import math
from datetime import timedelta
from typing import Any

from shoal._errors import ShoalError
from shoal._host import format_bytes
from shoal.cli.client import ApiKey, Host, Port, read_objects
from shoal.cli.table import print_table

_HEADINGS = ("NAME", "FORMAT", "MEMORY", "CONTEXT", "RUNNING", "WAITING", "UNLOADS IN", "ALIASES")


def ps(host: Host = "127.0.0.1", port: Port = 8080, api_key: ApiKey = None) -> None:
    """List the models that a server has loaded."""
    models = next(read_objects(host, port, api_key, "/api/ps", "models"))["models"]
    try:
        rows = [["".join(filter(str.isprintable, str(cell))) for cell in _row(model)] for model in models]
    except (LookupError, TypeError):
        raise ShoalError(f"the server on port {port} is not Shoal, or is an older one; check --port") from None
    print_table([_HEADINGS, *rows])


def _row(model: dict[str, Any]) -> tuple[object, ...]:
    return (
        model["name"],
        model["details"]["quantization_level"],
        format_bytes(model["memory"]),
        model["context_length"],
        model["running"],
        model["waiting"],
        "never" if model["expires_in"] is None else timedelta(seconds=math.ceil(model["expires_in"])),
        ", ".join(model["aliases"]),
    )
