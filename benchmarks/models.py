"""Pictures against transformers, embeddings against sentence-transformers, and experts against a dense model.

python -m benchmarks.models [pictures] [embeddings] [experts]

The first two need torch, transformers and sentence-transformers.
"""

import itertools
import random
import re
import tempfile
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from benchmarks.support.arguments import selected
from benchmarks.support.timing import interleaved_medians, timed
from shoal import Engine, Sampling
from shoal.api.dialects.embeddings import Embeddings
from shoal.engine.bench import measure
from shoal.engine.hosting.loading import LoadOptions
from shoal.engine.hosting.runner import Runner
from shoal.engine.requests.results import join
from tests.support.families import write_family
from tests.support.models import MINILM, SMOLVLM
from tests.support.pictures import draw, question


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


def embeddings() -> None:
    from sentence_transformers import SentenceTransformer

    found = {each for text in topics.values() for each in re.split(r"(?<=[.:]) ", " ".join(text.split()))}
    sentences, peer = random.Random(0).sample(sorted(found), 1000), SentenceTransformer(MINILM)
    sentences = [sentence[:250] for sentence in sentences]
    expected = peer.encode(sentences)
    for quant in (None, "q8_0"):
        with closing(Runner.local(MINILM, LoadOptions(quant=quant))) as runner:

            def ours(runner=runner) -> np.ndarray:
                chunks = runner.submit(Embeddings(input=sentences).build(runner.model)).mailbox.take()
                return np.array([np.frombuffer(result._embedding, "<f4") for result in join(chunks)])

            own, theirs = interleaved_medians(timed(ours), timed(lambda: peer.encode(sentences)))
            cosine = (ours() * expected).sum(axis=1).min()
            print(
                f"MiniLM as {runner.model.card.format}, 1,000 sentences: {own:.2f} s against {theirs:.2f} s, "
                f"{theirs / own:.2f}x; lowest cosine {cosine:.5f}"
            )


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


if __name__ == "__main__":
    for benchmark in selected(__doc__, pictures, embeddings, experts):
        benchmark()
