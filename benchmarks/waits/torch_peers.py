"""The peers that need torch, as a program for another interpreter. It answers each line of JSON with another.

python torch_peers.py TASK MODEL THREADS
"""

import json
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers


def rerank(model: str) -> Callable[..., Any]:
    """`predict` sorts the pairs by length. Small batches have the least padding, and stay in the processor's cache."""
    from sentence_transformers import CrossEncoder

    encoder = CrossEncoder(model, device="cpu", activation_fn=torch.nn.Sigmoid())
    return lambda query, documents: encoder.predict([(query, each) for each in documents], batch_size=16).tolist()


def picture(model: str) -> Callable[..., Any]:
    from PIL import Image

    # bfloat16 is the faster only with instructions for it.
    dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    network = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=dtype)
    processor = transformers.AutoProcessor.from_pretrained(model)

    def first_token(path: str, question: str) -> tuple[str, int]:
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=prompt, images=[Image.open(path)], return_tensors="pt")
        *tokens, last = network.generate(**inputs, max_new_tokens=1, do_sample=False)[0].tolist()
        return processor.decode([last]), len(tokens)

    return first_token


def main() -> None:
    task, model, threads = sys.argv[1:]
    torch.set_num_threads(int(threads))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    work = {"rerank": rerank, "picture": picture}[task](model)
    print(json.dumps("ready"), flush=True)
    for line in sys.stdin:
        print(json.dumps(work(*json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
