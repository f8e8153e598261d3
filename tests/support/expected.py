import json
from pathlib import Path

SMOLLM2, TINY, FAMILIES, FAMILIES_IN_LLAMA_CPP = (
    json.loads((Path(__file__).parents[1] / f"expected/{name}.json").read_text())
    for name in ("smollm2", "tiny", "families", "families-llama-cpp")
)
