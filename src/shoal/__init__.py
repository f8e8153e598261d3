"""Shoal runs open language models for many requests at once."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shoal._errors import ShoalError

if TYPE_CHECKING:
    from shoal.engine.results import Chunk, Result
    from shoal.library.engine import Engine
    from shoal.library.replies import Decision, Reply, ToolCall
    from shoal.library.scoring import Score
    from shoal.options.sampling import Sampling
    from shoal.text.tokenizers.tokenizer import Tokenizer

__all__ = ["Chunk", "Decision", "Engine", "Reply", "Result", "Sampling", "Score", "ShoalError", "Tokenizer", "ToolCall"]

# Each name is imported at its first use, since every command and worker process imports this package.
_MODULES = {
    "Chunk": "engine.results",
    "Decision": "library.replies",
    "Engine": "library.engine",
    "Reply": "library.replies",
    "Result": "engine.results",
    "Sampling": "options.sampling",
    "Score": "library.scoring",
    "Tokenizer": "text.tokenizers.tokenizer",
    "ToolCall": "library.replies",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'shoal' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"shoal.{_MODULES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
