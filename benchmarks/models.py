"""Kinds of model: pictures, experts, a recurrent model's cache, and the KV of sliding windows.

python -m benchmarks.models [pictures] [experts] [next_turn] [windows]

The first needs torch and transformers.
"""

import itertools
import random
import tempfile
from contextlib import closing
from pathlib import Path

import psutil

from benchmarks.support.arguments import selected
from benchmarks.support.files import gguf_file
from benchmarks.support.timing import interleaved_medians, timed
from shoal import Engine, Sampling
from shoal.engine.bench import measure
from shoal.engine.runner import Runner
from shoal.options import LoadOptions
from tests.support.models import SMOLVLM
from tests.support.pictures import draw, question
from tests.support.tiny_models.families import write_family


def pictures() -> None:
    import torch
    import transformers

    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    processor, pixel_offsets = transformers.AutoProcessor.from_pretrained(SMOLVLM), itertools.count()
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]}]

    def uncached_image():
        image = draw("page")
        image.putpixel((next(pixel_offsets), 0), (0, 0, 0))  # so that no cache helps
        return image

    def theirs() -> None:
        prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
        model.generate(**processor(text=prompt, images=[uncached_image()], return_tensors="pt"), max_new_tokens=1)

    with Engine(SMOLVLM) as engine:
        ours = timed(lambda: engine.chat(question("What is this?", uncached_image()), Sampling(max_tokens=1)))
        own, peer = interleaved_medians(ours, timed(theirs))
    print(f"SmolVLM-256M, 640 x 480 in 13 tiles, first token: {own:.1f} s against {peer:.1f} s, {peer / own:.2f}x")


def experts() -> None:
    """Random weights in the shape of Qwen3-30B-A3B's layers, with 32 experts for its 128."""
    shape = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    shape |= {"num_hidden_layers": 4, "intermediate_size": 8 * 768}
    sparse = {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    options = LoadOptions(quant="q4_0", drafts=False)
    with tempfile.TemporaryDirectory() as root:
        folders = (
            write_family(Path(root, "a"), "qwen3 moe", **shape, **sparse),
            write_family(Path(root, "b"), "qwen3", **shape),
        )
        with closing(Runner.local(folders[0], options)) as first, closing(Runner.local(folders[1], options)) as second:
            for batch in (1, 16):
                runs = (lambda r=runner, b=batch: measure(r, 8, 64, b)["t_tg"] for runner in (first, second))
                mixture, dense = interleaved_medians(*runs, rounds=7)
                print(f"experts against their active size, dense; batch {batch}: {mixture / dense:.2f}x the time")


def next_turn() -> None:
    """A recurrent model's second turn of a chat, and another chat with the same system prompt."""
    words = " ".join(random.choices(["red", "green", "blue", "fish", "water", "stone"], k=4000))
    chat = [{"role": "system", "content": words}, {"role": "user", "content": "Hello"}]
    with Engine(gguf_file("Qwen3.5-2B-Q4_0")) as engine:
        first = engine.chat(chat, Sampling(max_tokens=32, seed=0))
        turns = [{"role": "assistant", "content": first.text}, {"role": "user", "content": "Go on"}]
        others = {"its second turn": chat + turns, "another chat with its system prompt": [chat[0], turns[1]]}
        print(f"a first turn of {first.usage.prompt_tokens:,} tokens: {first.usage.prompt_seconds:.1f} s")
        for name, messages in others.items():
            usage = engine.chat(messages, Sampling(max_tokens=1)).usage
            print(f"{name}: {usage.cached_tokens:,} of {usage.prompt_tokens:,} cached, {usage.prompt_seconds:.2f} s")


def windows() -> None:
    """Gemma 3 4B's layers, windows and KV heads, with narrow matrices so that 16,000 tokens take little time."""
    shape = {"num_hidden_layers": 34, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 256}
    shape |= {"sliding_window": 1024, "max_position_embeddings": 131072}
    tokens, full_layers = 16000, 34 // 6
    needed = (full_layers * tokens + (34 - full_layers) * 1024) * 4 * 256 * 2 * 2
    with tempfile.TemporaryDirectory() as root, Engine(write_family(Path(root), "gemma 3", **shape)) as engine:
        before = psutil.Process().memory_info().rss
        engine.generate(random.choices(range(256), k=tokens - 200), Sampling(max_tokens=200, ignore_eos=True))
        grown = psutil.Process().memory_info().rss - before
        committed = engine._runner.model.cache_bytes(engine._runner.stats.touched)
    print(f"at {tokens:,} tokens the layers need {needed / 1e6:.0f} MB of KV")
    print(f"pages ever used: {committed / needed:.2f}x that need; the growth of the process: {grown / needed:.2f}x")


if __name__ == "__main__":
    for benchmark in selected(__doc__, pictures, experts, next_turn, windows):
        benchmark()
