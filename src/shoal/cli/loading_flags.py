"""The flags of every command that loads a model."""

from typing import Annotated

from typer import Argument, Option

from shoal.backends import select
from shoal.engine import loading
from shoal.models import families

Model = Annotated[str, Argument(metavar="MODEL", help="A Hugging Face id, id:Q4_K_M, a folder or a .gguf file.")]
Backend = Annotated[select.Backend, Option(help="What computes the model.")]
Quant = Annotated[families.Quant | None, Option(help="What safetensors become at load.  [default: q8_0]")]
Threads = Annotated[int | None, Option(help="Compute threads.  [default: the usable physical cores]")]
CtxSize = Annotated[int | None, Option(help="Tokens in the longest request.  [default: the model's, if it fits]")]
Parallel = Annotated[int, Option(help="Requests in a batch.")]
KvTokens = Annotated[int | None, Option(help="Tokens in the shared KV pool.  [default: from the free memory]")]
Drafts = Annotated[bool, Option(help="Guess ahead from the prompt when that pays. The output is the same.")]

PARALLEL = loading.LoadOptions.parallel
