"""Records transformers' log-likelihoods of some continuations, for a tiny model with a BOS.

python -m tests.expected.make_loglikelihoods
"""

import json
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.models import write_folder

CASES = [("The sky is", " blue"), ("Q: 2 + 2?\nA:", " 4"), ("Déjà vu in 北京", " again, naïvely"), ("a", "b")]


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        folder = write_folder(Path(root) / "bos", adds_bos=True)
        model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    scores = []
    for context, continuation in CASES:
        start, ids = len(tokenizer.encode(context)), tokenizer.encode(context + continuation)
        assert ids[0] == tokenizer.bos_token_id
        with torch.no_grad():
            logprobs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        total = sum(logprobs[at - 1, ids[at]].item() for at in range(start, len(ids)))
        scores.append([context, continuation, round(total, 4)])
    path = Path(__file__).with_name("loglikelihoods.json")
    path.write_text(json.dumps(scores, ensure_ascii=False) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
