import json
from pathlib import Path

SMOLLM2, TINY = (
    json.loads((Path(__file__).parents[1] / f"expected/{n}.json").read_text()) for n in ("smollm2", "tiny")
)
