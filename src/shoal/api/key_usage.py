"""What each API key has used."""

from prometheus_client import CollectorRegistry, Counter

_COUNTERS = {
    "requests": "Requests that ran on a model",
    "prompt_tokens": "Prompt tokens, cached or not",
    "cached_tokens": "Prompt tokens found in the cache",
    "generated_tokens": "Tokens generated",
}


class KeyUsage:
    """Counts by the key's name and the model. The counts outlive a model's unloading."""

    def __init__(self) -> None:
        self.metrics = CollectorRegistry()
        self._counters = [
            Counter(f"shoal_key_{name}", description, ["key", "model"], registry=self.metrics)
            for name, description in _COUNTERS.items()
        ]

    def add(self, key_name: str, model: str, prompt: int, cached: int, generated: int) -> None:
        """One request's tokens. A server with no keys counts nothing."""
        if key_name:
            for counter, amount in zip(self._counters, (1, prompt, cached, generated), strict=True):
                counter.labels(key_name, model).inc(amount)
