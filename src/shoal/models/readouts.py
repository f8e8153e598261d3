"""What a model's last rows become: a token, an embedding or a relevance score."""

from dataclasses import dataclass
from typing import Literal

from shoal.models.primitives import Linear

PoolingMode = Literal["mean", "cls", "max", "lasttoken"]

# For a reranker whose template takes one. It is the task that Qwen3-Reranker's authors give as its default.
DEFAULT_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


@dataclass(frozen=True)
class Sample:
    """The head gives logits, from which the next token is drawn."""


@dataclass(frozen=True, kw_only=True)
class Pool:
    """A text's rows are pooled, and any head takes that row to the embedding."""

    mode: PoolingMode
    dimensions: int
    normalised: bool
    has_head: bool = False
    lower_case: bool = False  # of the text, before it is tokenised
    prompts: tuple[tuple[str, str], ...] = ()  # (name, text that goes before an input)
    default_prompt: str = ""  # the text for a request that names none


@dataclass(frozen=True, kw_only=True)
class Classify:
    """One row of a query and a document goes through the head. The score is sigmoid(relevant - irrelevant logit)."""

    mode: PoolingMode
    relevant: int = 0  # among the head's outputs
    irrelevant: int | None = None
    # The table of positions has `context` rows for the first text's token type, and then as many for the second's.
    has_token_types: bool = False
    # A decoder's prompt, with {query}, {document} and perhaps {instruction}. An encoder's tokenizer frames the pair.
    template: str | None = None
    generates: bool = False  # the head is a language model's own, so it can write text too


@dataclass(frozen=True)
class Dense:
    linear: Linear
    tanh: bool = False


@dataclass(frozen=True)
class DenseHead:
    """The layers after pooling. A decoder may have none, since its final norm is part of its head."""

    layers: tuple[Dense, ...] = ()
