"""Records what llama.cpp's DRY, XTC, typical-p and top-n-sigma do to SmolLM2's logits. It needs llama-cpp-python.

python -m tests.expected.make_samplers SMOLLM2.gguf
"""

import ctypes
import json
import sys
from pathlib import Path

import llama_cpp as llama
import numpy as np

TEXTS = ["Once upon a time, there was a", "The three best things about winter are", "def main():\n    "]
KEPT = 1500  # of each row's logits; the others are banned
FILTERS = [
    {"typical_p": 0.9},
    {"typical_p": 0.2},
    {"top_n_sigma": 1.0},
    {"top_n_sigma": 4.5, "top_p": 0.8},
    {"xtc_threshold": 0.02},
    {"xtc_threshold": 0.3},
    {"top_k": 40, "typical_p": 0.5},
    {"top_k": 40, "top_p": 0.95, "min_p": 0.05, "xtc_threshold": 0.05},
    {"top_n_sigma": 5.0, "typical_p": 0.6, "top_p": 0.9, "min_p": 0.2, "xtc_threshold": 0.04},
]
REPEATS = [
    "I like green tea and I like green apples and I like green",
    "one two three four one two three four one two three four one two",
    "Name: Ann Lee\nName: Ann Ray\nName: Ann",
    "a cat sat <end> on a mat, a cat sat <end> on a",
    "ha ha ha ha ha ha ha ha ha ha ha ha ha ha ha ha ha",
]
DRY = [
    {"dry_multiplier": 0.8},
    {"dry_multiplier": 2, "dry_base": 1.1, "dry_allowed_length": 1, "dry_penalty_last_n": 9},
    {"dry_multiplier": 1, "dry_allowed_length": 0, "dry_sequence_breakers": ["<end>"]},
    {"dry_multiplier": 1, "dry_sequence_breakers": []},
]


def applied(samplers, logits):
    """Each token that is left, and its logit."""
    for sampler in samplers:  # banned tokens are taken out in between, since they make typical-p's entropy NaN
        data = (llama.llama_token_data * len(logits))(*((token, logit, 0) for token, logit in logits.items()))
        candidates = llama.llama_token_data_array(data, len(data), -1, False)
        llama.llama_sampler_apply(sampler, ctypes.byref(candidates))
        logits = {each.id: each.logit for each in candidates.data[: candidates.size] if each.logit > -np.inf}
    return logits


def chain(settings):
    makers = {
        "top_n_sigma": llama.llama_sampler_init_top_n_sigma,
        "top_k": llama.llama_sampler_init_top_k,
        "typical_p": lambda value: llama.llama_sampler_init_typical(value, 0),
        "top_p": lambda value: llama.llama_sampler_init_top_p(value, 0),
        "min_p": lambda value: llama.llama_sampler_init_min_p(value, 0),
        "xtc_threshold": lambda value: llama.llama_sampler_init_xtc(1.0, value, 0, 1),
    }
    return [make(settings[name]) for name, make in makers.items() if name in settings]


def dry_penalties(model, tokens, settings):
    breakers = [each.encode() for each in settings.get("dry_sequence_breakers", ["\n", ":", '"', "*"])]
    numbers = (
        settings.get(f"dry_{name}", default)
        for name, default in (("base", 1.75), ("allowed_length", 2), ("penalty_last_n", 64))
    )
    texts = (ctypes.c_char_p * len(breakers))(*breakers)
    sampler = llama.llama_sampler_init_dry(model._model.vocab, settings["dry_multiplier"], *numbers, texts, len(texts))
    for token in tokens:
        llama.llama_sampler_accept(sampler, token)
    return {token: logit for token, logit in applied([sampler], dict.fromkeys(tokens, 0.0)).items() if logit}


def main(path):
    model, record = llama.Llama(path, logits_all=True, verbose=False), {"filters": [], "dry": []}
    for text in TEXTS:
        model.reset()
        model.eval(model.tokenize(text.encode()))
        row = model.scores[model.n_tokens - 1]
        logits = [round(float(each), 5) for each in row[np.sort(np.argsort(-row)[:KEPT])]]
        kept = [[each, sorted(applied(chain(each), dict(enumerate(logits))))] for each in FILTERS]
        record["filters"].append({"logits": logits, "kept": kept})
    for text in REPEATS:
        tokens = model.tokenize(text.encode())
        record["dry"] += [[tokens, each, dry_penalties(model, tokens, each)] for each in DRY]
    Path(__file__).with_name("samplers.json").write_text(json.dumps(record, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
