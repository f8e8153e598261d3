"""A short list of models to start with. Its figures are recorded, so that showing it needs no network."""

from dataclasses import dataclass

from shoal._literals import Quant
from shoal.backends.common.sizing import WORKING_BYTES

_BYTES_PER_WEIGHT = {"q4_0": 18 / 32, "q8_0": 34 / 32, "none": 2}


@dataclass(frozen=True)
class Suggestion:
    name: str
    title: str
    summary: str
    parameters: float
    size: float  # bytes to download
    cache: float  # bytes, for 1,024 tokens

    def memory(self, quant: Quant | None, *, as_floats: bool) -> int:
        """Estimate the least memory that the model runs in. Only its headers give the true figure."""
        if as_floats:
            weights = self.parameters * _BYTES_PER_WEIGHT["none"]
        elif ":" in self.name:  # a GGUF file, which stays as it is
            weights = self.size
        else:
            weights = self.parameters * _BYTES_PER_WEIGHT[quant or "q8_0"]
        return int(weights + WORKING_BYTES + self.cache)


SUGGESTIONS = (
    Suggestion("HuggingFaceTB/SmolLM2-135M-Instruct", "SmolLM2 135M", "Tiny, for a first try.", 135e6, 269e6, 24e6),
    Suggestion("HuggingFaceTB/SmolVLM-256M-Instruct", "SmolVLM 256M", "Tiny, and reads pictures.", 256e6, 513e6, 24e6),
    Suggestion("HuggingFaceTB/SmolLM2-1.7B-Instruct", "SmolLM2 1.7B", "Chat on a small machine.", 1.7e9, 3.4e9, 201e6),
    Suggestion("HuggingFaceTB/SmolLM3-3B", "SmolLM3 3B", "Chat, reasoning and tools.", 3.1e9, 6.2e9, 75e6),
    Suggestion("unsloth/Qwen3.5-4B-GGUF:Q4_K_M", "Qwen3.5 4B", "Reasoning, tools and pictures.", 4.5e9, 3.4e9, 85e6),
    Suggestion("unsloth/gemma-4-E4B-it-GGUF:Q4_K_M", "Gemma 4 E4B", "Many languages, and pictures.", 8e9, 6e9, 60e6),
    Suggestion("ggml-org/gpt-oss-20b-GGUF:MXFP4", "gpt-oss 20B", "Longer reasoning, and tools.", 21e9, 12.1e9, 50e6),
    Suggestion(
        "unsloth/Qwen3-Coder-30B-A3B-Instruct-GGUF:Q4_K_M",
        "Qwen3 Coder 30B",
        "For coding agents.",
        30.5e9,
        18.6e9,
        101e6,
    ),
)
