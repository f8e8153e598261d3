"""Shoal runs open language models for many requests at once."""

from shoal._errors import ShoalError
from shoal.engine.requests.options import Sampling
from shoal.engine.requests.results import Chunk, Result
from shoal.library.engine import Engine
from shoal.library.replies import Decision, Reply, ToolCall
from shoal.text.tokenizers.tokenizer import Tokenizer

__all__ = ["Chunk", "Decision", "Engine", "Reply", "Result", "Sampling", "ShoalError", "Tokenizer", "ToolCall"]
