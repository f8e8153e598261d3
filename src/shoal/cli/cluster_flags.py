"""The flags of the commands that start a cluster's nodes."""

import re
from pathlib import Path
from typing import Annotated

from typer import Option

from shoal._errors import RequestError

Memory = Annotated[
    str | None, Option(metavar="SIZE", help="The most that models may take here, as in 8GB.  [default: what is free]")
]
Tls = Annotated[
    Path | None,
    Option(metavar="FOLDER", help="Encrypt the cluster's traffic, with the ca.crt, node.crt and node.key in there."),
]


def parse_size(text: str | None) -> int | None:
    """G and GB are 1,000 million bytes, as Shoal prints them, and GiB is 2**30. A bare number is bytes."""
    if text is None:
        return None
    if match := re.fullmatch(r"\s*(\d{1,15}(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", text.lower()):
        size = int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
        if size >= 1_000_000:
            return size
    raise RequestError(f"--memory is {text!r}; give a size with its unit, as in 800MB, 1.5GB or 16GiB")
