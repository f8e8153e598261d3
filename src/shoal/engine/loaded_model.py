"""The facts about a model that requests are checked against, and that any thread may read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shoal._errors import RequestError
from shoal.backends.common.sizing import WORKING_BYTES
from shoal.catalog.listing import ModelCard
from shoal.engine.adapters import LoadedAdapter
from shoal.engine.provenance import Provenance
from shoal.text.constraints.matcher import GrammarCompiler
from shoal.text.tokenizers.vocabulary import Vocabulary

OWN_ADAPTER = ""  # the name of an adapter that is part of the model, as Ollama has them


@dataclass(frozen=True)
class LoadedModel:
    path: Path  # its folder or GGUF file
    card: ModelCard
    vocabulary: Vocabulary
    grammars: GrammarCompiler
    sampling_defaults: Mapping[str, Any]
    page_size: int
    pools: tuple[tuple[int, int], ...]  # (entries, bytes of each) for each cache group, and then for the states
    weight_bytes: int  # on its back end
    ctx_size: int
    kv_tokens: int
    parallel: int
    threads: int
    provenance: Provenance
    adapters: Mapping[str, LoadedAdapter] = field(default_factory=dict)
    has_new_weights: bool = False  # they are no longer those at `path`
    cache_epoch: bytes = b""  # salts the prefix cache's keys, so another value leaves all its entries behind
    bytes_beside_cards: int | None = None  # of the host's memory, if cards hold some or all of the model
    place: str = ""  # where it runs, for people
    window: int = 0  # the longest sliding window or indexer's budget, in tokens
    sees_past_window: bool = True  # some layer does
    has_same_bits: bool = True  # its back end promises the same bits in any batch
    truncate_inputs: bool = False  # whether a text that is too long to embed is cut, where a request doesn't say
    baselines: dict[bytes, list[float]] = field(default_factory=dict)  # the scores of recent `Baseline`s, by digest

    def find_adapter(self, name: str | None) -> LoadedAdapter | None:
        if name is None:
            return self.adapters.get(OWN_ADAPTER)
        if not isinstance(name, str) or name not in self.adapters:
            loaded = ", ".join(self.adapters) or "none"
            raise RequestError(f"no adapter is named {name!r:.80}; this model has {loaded}", "adapter")
        return self.adapters[name]

    def provenance_with(self, adapter: str | None) -> Provenance:
        own = self.find_adapter(adapter)
        return replace(self.provenance, adapter=own.digest.hex()[:12]) if own else self.provenance

    @property
    def max_bytes(self) -> int:
        """The host's memory that the model takes with every page in use."""
        if self.bytes_beside_cards is not None:
            return self.bytes_beside_cards
        return self.weight_bytes + WORKING_BYTES + self.cache_bytes([entries for entries, _ in self.pools])

    def cache_bytes(self, entries: Sequence[int]) -> int:
        """The memory of this many entries from each pool."""
        return sum(count * size for count, (_, size) in zip(entries, self.pools, strict=False))
