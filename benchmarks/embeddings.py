"""Embedding 256 passages of 30 to 90 words, beside ONNX Runtime in float32. Both sides start from the text.

python -m benchmarks.embeddings [--runs 5]
"""

import argparse
import random
from collections.abc import Callable
from functools import partial

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

from benchmarks.support.timing import interleaved_medians, timed
from benchmarks.whole_jobs import passages
from shoal import Engine, Tokenizer, _host
from shoal.checkpoints.blocks import Floats

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
PEER_BATCHES = 4, 8, 16, 32


def onnx_embedder() -> Callable[[list[str], int], Floats]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = _host.usable_cores()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its idle threads would slow Shoal
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, "onnx/model.onnx"), options)
    tokenizer = Tokenizer.load(MODEL)

    def embed(texts: list[str], batch: int) -> Floats:
        """The batches are sorted by length, so there is little padding."""
        tokens, vectors = [tokenizer.encode(text) for text in texts], {}
        order = sorted(range(len(texts)), key=lambda index: len(tokens[index]))
        for some in (order[start : start + batch] for start in range(0, len(order), batch)):
            ids = np.array([tokens[index] + [0] * (len(tokens[some[-1]]) - len(tokens[index])) for index in some])
            mask = (ids != 0).astype(np.int64)
            (rows,) = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
            vectors |= zip(some, (mask[:, None].astype(np.float32) @ rows)[:, 0], strict=True)
        sums = np.array([vectors[index] for index in range(len(texts))])
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    return embed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=5)
    runs, rng, peer = parser.parse_args().runs, random.Random(0), onnx_embedder()
    texts = [" ".join(each.split()[: rng.randint(30, 90)]) for each in list(passages(90))[:256]]
    with Engine(MODEL) as engine:
        checked = [*texts, *(" ".join(text.split()[: 1 + index % 4]) for index, text in enumerate(texts))]
        cosine = (engine.embed(checked).astype(float) * peer(checked, 8)).sum(axis=1).min()
        sides = [partial(engine.embed, texts), *(partial(peer, texts, batch) for batch in PEER_BATCHES)]
        ours, *theirs = interleaved_medians(*map(timed, sides), rounds=runs)
    best, batch = min(zip(theirs, PEER_BATCHES, strict=True))
    print(f"Shoal {ours:.3f} s; ONNX Runtime {best:.3f} s, in batches of {batch}; ratio {best / ours:.2f}")
    print(f"The lowest cosine, with texts of one to four words too: {cosine:.7f}")


if __name__ == "__main__":
    main()
