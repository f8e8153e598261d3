"""lm-eval's scoring, new weights in place, and the cost of each sampler. It needs .venv/training, from `make test`.

.venv/training/bin/python -m benchmarks.evaluation [task] [updates] [samplers]

`task` also times lm-eval's client of llama-server, if LLAMA_CPP names the folder that has that program.
"""

import logging
import os
import random
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.models.gguf import GGUFLM
from lm_eval.models.huggingface import HFLM

import shoal
from benchmarks.support.arguments import selected
from benchmarks.support.files import gguf_file
from benchmarks.support.peer_programs import Peer
from benchmarks.support.timing import interleaved_medians, timed
from shoal import _host
from shoal.checkpoints.locate import locate
from shoal.lm_eval import ShoalLM

MODEL, QUESTIONS = "HuggingFaceTB/SmolLM2-360M-Instruct", 16
_THINGS = ("apples", "train tickets", "library books", "copper coins", "bottles of water", "chairs")


def _question(rng: random.Random) -> tuple[str, list[str]]:
    """A question, and its choices with the right one first."""
    first, second, thing = rng.randint(2, 40), rng.randint(2, 40), rng.choice(_THINGS)
    text = f"Question: A shop has {first} {thing} and is sent {second} more. How many does it have then?\nAnswer:"
    return text, [f" {first + second + off} {thing}" for off in (0, 1, -2, 10)]


def _requests(*, shares_examples: bool) -> list[Instance]:
    rng, pairs = random.Random(0), []
    for number in range(QUESTIONS):
        examples = random.Random(1 if shares_examples else 1 + number)
        shots = "".join(f"{text}{choices[0]}\n\n" for text, choices in (_question(examples) for _ in range(5)))
        text, choices = _question(rng)
        pairs += [(shots + text, choice) for choice in choices]
    return [Instance("loglikelihood", {}, pair, 0) for pair in pairs]


def _scored(lm, requests: list[Instance]) -> tuple[float, np.ndarray]:
    began = time.perf_counter()
    scores = lm.loglikelihood(requests, disable_tqdm=True)
    return time.perf_counter() - began, np.array([each[0] for each in scores])


def task() -> None:
    """Four choices and five examples, which are each question's own, as lm-eval draws them, or shared, as in MMLU."""
    path = str(locate(MODEL))
    for shares_examples in (False, True):
        requests, found = _requests(shares_examples=shares_examples), {}
        for name, make in {
            "Shoal": lambda: ShoalLM(path),
            "Shoal, quant=none": lambda: ShoalLM(path, quant="none"),
            "Shoal, quant=none, parallel=1": lambda: ShoalLM(path, quant="none", parallel=1),
            "hf, float32": lambda: HFLM(path, device="cpu", dtype="float32", batch_size=8),
            "hf, bfloat16": lambda: HFLM(path, device="cpu", dtype="bfloat16", batch_size=8),
        }.items():
            _scored(lm := make(), [Instance("loglikelihood", {}, ("Warm", " up now"), 0)])
            found[name] = _scored(lm, requests)
        if programs := os.environ.get("LLAMA_CPP"):
            flags = "-m", gguf_file("360M-Q8_0"), "-t", _host.usable_cores(), "-c", 2048, "-np", 1
            with Peer("llama.cpp", Path(programs), []).serve(*flags) as url:
                found["gguf client, llama-server"] = _scored(GGUFLM(url), requests)
        print(f"\n{QUESTIONS} questions, with {'the same' if shares_examples else 'their own'} examples")
        for name, (seconds, scores) in found.items():
            error = f"{np.abs(scores - found['hf, float32'][1]).max():.4f}" if len(scores) else "it gave no scores"
            print(f"{name:32}{seconds:7.2f} s {seconds / found['Shoal'][0]:6.2f}x   off float32 by {error}")
        print("same bits at any batch size:", np.array_equal(*(found[each][1] for each in found if "none" in each)))


def updates() -> None:
    for name in (MODEL, "HuggingFaceTB/SmolLM2-1.7B-Instruct"):
        path = locate(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)
        for each in model.parameters():
            each.data = each.data.clone()  # out of the mapped file, as a trainer's are
        with shoal.Engine(path) as engine:
            works = (
                lambda path=path: shoal.Engine(path).close(),
                lambda model=model: engine.update_weights(model.named_parameters()),
                lambda path=path: engine.update_weights(path),
            )
            load, pairs, folder = interleaved_medians(*map(timed, works))
        print(f"{name}: a load {load:.2f} s; an update from parameters {pairs:.2f} s, from a folder {folder:.2f} s")


def samplers() -> None:
    """A batch of 16, at temperature 0.8."""
    settings = {
        "none": {},
        "typical-p": {"typical_p": 0.9},
        "top-n-sigma": {"top_n_sigma": 1.5},
        "XTC": {"xtc_probability": 0.5},
        "DRY": {"dry_multiplier": 0.8, "dry_penalty_last_n": -1},
        "min_tokens": {"min_tokens": 32, "stop_token_ids": [2]},
        "bad_words": {"bad_words": ["the", "once upon", "forest"]},
        "allowed_token_ids": {"allowed_token_ids": range(100, 20000)},
    }
    prompts = [f"Write story number {number} about a fox. Once upon a time" for number in range(16)]
    with shoal.Engine(MODEL, drafts=False) as engine:

        def seconds(own: dict[str, object]) -> float:
            results = engine.generate(prompts, shoal.Sampling(max_tokens=32, ignore_eos=True, seed=1, **own))
            return median(each.usage.completion_seconds for each in results)

        times = interleaved_medians(*(lambda own=own: seconds(own) for own in settings.values()), rounds=5)
    for name, each in zip(settings, times, strict=True):
        print(f"{name:20}{each / times[0] - 1:+6.1%}")


if __name__ == "__main__":
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    for benchmark in selected(__doc__, task, updates, samplers):
        benchmark()
