"""Checks and measures a card, beside llama.cpp's CUDA or HIP build and transformers. It needs no network.

python -m benchmarks.cuda [--llama FOLDER] [--minutes 8] [--out FILE] [PART ...]

It writes its own random weights, 23 GB in all, while the conformance suite runs. Each figure is saved as soon as it is
measured, and no part starts after `--minutes`, so name the rest in a second run. `capped` gives the card 8 GB, and
llama.cpp as many layers of experts on the CPU as Shoal has there. transformers holds bfloat16, and is left out where
that doesn't fit. `--device cpu --file FILE dense` tries the script itself on a small file.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.compare import Case, Speeds
from benchmarks.support.files import gguf_file
from benchmarks.support.peer_programs import Peer
from shoal._host import usable_cores
from shoal.catalog.downloads import ModelFiles
from shoal.engine.bench import measure
from shoal.engine.plan import LoadPlan, plan_load
from shoal.engine.runner import Runner
from shoal.models.parts import GatedDelta, experts_of
from shoal.models.spec import Model
from shoal.options import LoadOptions

FILES = {
    "dense": "Llama-3.1-8B-Q4_K_M",
    "capped": "Qwen3-30B-A3B-whole-Q4_0",
    "mixture": "Qwen3-30B-A3B-whole-Q4_0",
    "recurrent": "Qwen3.5-2B-Q4_0",
}
CASES = [Case(8, 32, 1), Case(8, 32, 8), Case(8, 32, 32), Case(512, 1, 1), Case(8192, 1, 1)]
CAPPED_CASES = [Case(8, 32, 1), Case(8, 16, 16), Case(2048, 1, 1)]
CONFORMANCE = ["tests/backends/torch", "tests/backends/test_conformance.py", "tests/backends/test_eager.py"]


def seconds(work: Callable[[], torch.Tensor]) -> float:
    began = time.perf_counter()
    work().flatten()[0].item()
    return time.perf_counter() - began


def card_limits(device: str) -> dict[str, float]:
    """Bytes and bfloat16 products a second, each the best of ten."""
    side = 512 if device == "cpu" else 8192
    values, square = torch.ones(1 << 28, device=device), torch.randn(side, side, device=device, dtype=torch.bfloat16)
    reading, multiplying = (min(seconds(work) for _ in range(10)) for work in (values.sum, lambda: square @ square))
    return {"bytes": values.nbytes / reading, "products": side**3 / multiplying}


def share_of_limits(model: Model, case: Case, speed: float, limits: dict[str, float]) -> float:
    """Of the speed at which the matmuls alone would fill the card's memory bus or its multipliers."""
    is_decode, size = case.pp <= 8, model.head.weight.size
    tokens = case.pl if is_decode else min(case.pp, 2048)
    for layer in model.layers:
        size += sum(tensor.size for tensor in layer.active_tensors())
        if experts := experts_of(layer.mlp):
            count, active, mlp = len(experts.experts), experts.routing.active, experts.experts[0]
            used = count * (1 - (1 - active / count) ** tokens)
            size += (used - active) * sum(each.weight.size for each in (mlp.gate, mlp.up, mlp.down) if each)
    products = model.active_parameters - (not is_decode) * model.head.weight.rows * model.head.weight.columns
    return speed / min(limits["products"] / products, tokens * limits["bytes"] / size)


def transformers_speeds(model: Model, cases: list[Case], device: str) -> Iterator[float]:
    """Bare forward passes of a random model with the same shape."""
    import transformers

    spec, kind = model.spec, "llama"
    settings = {"hidden_size": spec.width, "intermediate_size": spec.mlp_width, "num_hidden_layers": spec.layers}
    settings |= {"num_attention_heads": spec.heads, "num_key_value_heads": spec.kv_heads, "vocab_size": spec.vocabulary}
    settings |= {"head_dim": next(layer.heads.size for layer in model.layers if layer.heads)}
    if experts := experts_of(model.layers[0].mlp):
        kind, inner = "qwen3_moe", experts.experts[0].up.weight.rows
        settings |= {"num_experts": len(experts.experts), "num_experts_per_tok": experts.routing.active}
        settings |= {"moe_intermediate_size": inner}
    elif isinstance(mixer := model.layers[0].mixer, GatedDelta):
        kind = "qwen3_5_text"
        settings |= {"linear_num_key_heads": mixer.scan.key_heads, "linear_num_value_heads": mixer.scan.value_heads}
    with torch.device(device):
        config = transformers.AutoConfig.for_model(kind, **settings)
        peer = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)

    @torch.inference_mode()
    def speed(case: Case) -> float:
        def step(tokens: int) -> torch.Tensor:
            ids = torch.randint(spec.vocabulary, (case.pl, tokens), device=device)
            outputs[:] = [peer(ids, past_key_values=outputs[0].past_key_values if outputs else None, logits_to_keep=1)]
            return outputs[0].logits

        outputs = []
        prefill = seconds(lambda: step(case.pp))
        return case.pp / prefill if case.pp > 8 else case.pl / min(seconds(lambda: step(1)) for _ in range(4))

    return (max(speed(case), speed(case)) for case in cases)


def measure_part(part: str, path: Path, options: argparse.Namespace) -> Iterator[tuple[LoadPlan, Case, Speeds]]:
    """Shoal's figures, and then each peer's, one at a time. Only one side holds the card's memory at once."""
    cases = CAPPED_CASES if part == "capped" else CASES
    cases = cases[:4] if options.device == "cpu" else cases
    longest, cap = max(case.pp for case in cases) + 64, "8GB" if part == "capped" else None
    loading = LoadOptions(backend="torch", device=options.device, gpu_memory=cap, drafts=False, disk_cache=0)
    loading = loading.replace(ctx_size=longest, kv_tokens=longest + 2048)
    plan = plan_load(part, ModelFiles(path), loading)
    with closing(Runner.local(path, loading)) as runner:
        for case in cases:
            (key,) = case.figures  # the first run compiles the kernels and records the graphs
            yield plan, case, {"Shoal": max(measure(runner, *case)[key] for _ in range(2))}
    if options.llama:
        places = plan.division.places if plan.division else []
        flags = ["-ngl", "999", "-fa", "on", "-b", "2048", "-ub", "2048"]
        flags += ["--n-cpu-moe", str(sum(len(place.host_experts) for place in places))]
        peer = Peer("llama.cpp", options.llama.resolve(), [flags])
        for case in cases:
            yield plan, case, {peer.name: peer.measure(path, usable_cores(), flags, *case)[next(iter(case.figures))]}
    has_room = options.device == "cpu" or 2.3 * plan.model.parameters < torch.cuda.mem_get_info(options.device)[0]
    if part != "capped" and has_room and find_spec("transformers"):
        for case, speed in zip(cases, transformers_speeds(plan.model, cases, options.device), strict=True):
            yield plan, case, {"transformers": speed}
        torch.cuda.empty_cache()


def main() -> None:
    parts = ["conformance", *FILES]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=[*parts, "all"], default="all")
    parser.add_argument("--llama", type=Path, metavar="FOLDER", help="the build/bin of llama.cpp")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--file", help="a GGUF file, in place of every shape")
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--out", type=Path, default=Path("build/cuda.jsonl"))
    options = parser.parse_args()
    parts = parts if "all" in options.parts else [each for each in parts if each in options.parts]
    deadline = time.monotonic() + 60 * options.minutes
    card = "the CPU" if options.device == "cpu" else torch.cuda.get_device_name(options.device)
    options.out.parent.mkdir(parents=True, exist_ok=True)

    def save(**row: object) -> None:
        with options.out.open("a", encoding="utf-8") as file:
            print(json.dumps(row | {"card": card}), file=file)

    names = {part: options.file or FILES[part] for part in parts if part in FILES}
    with ThreadPoolExecutor() as pool:
        files = {name: pool.submit(gguf_file, name) for name in set(names.values())}
        if "conformance" in parts:
            chosen = ["-k", "(triton or test_cuda or test_kernels) and not compile", "-n", str(min(usable_cores(), 12))]
            status = subprocess.run(
                [sys.executable, "-m", "pytest", "-q", "--tb=short", *CONFORMANCE, *chosen]
            ).returncode
            save(part="conformance", passed=not status)
    limits = card_limits(options.device)
    torch.cuda.empty_cache()
    save(part="limits", **limits)
    print(f"{card}: {limits['bytes'] / 1e9:,.0f} GB/s, {limits['products'] / 1e12:,.1f} T products a second\n")
    print("| Part | Case | Side | Tokens a second | Share of the limit, or Shoal's ratio |\n|---|---|---|--:|--:|")
    for part, name in names.items():
        if time.monotonic() > deadline:
            print(f"| {part} | Not run, for lack of time | | | |")
            continue
        ours = {}
        for plan, case, speeds in measure_part(part, files[name].result(), options):
            ((side, speed),), (figure,) = speeds.items(), case.figures.values()
            share, ratio = share_of_limits(plan.model, case, speed, limits), ours.setdefault(case, speed) / speed
            last = f"{ratio:.2f}x" if side != "Shoal" else "" if part == "capped" else f"{share:.0%}"
            print(f"| {part} | {figure} | {side} | {speed:,.1f} | {last} |", flush=True)
            save(part=part, case=figure, side=side, speed=speed, share=share)


if __name__ == "__main__":
    main()
