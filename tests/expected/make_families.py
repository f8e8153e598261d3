"""Writes what transformers, sentence-transformers and llama.cpp give for the families, pictures and embeddings.

From the repository's root, with torch, transformers, sentence-transformers, pillow, gguf and ml_dtypes installed:

    python -m tests.expected.make_families

and with the bench extra: python -m tests.expected.make_families llama.cpp
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.support import pictures
from tests.support.models import MINILM, SMOL, SMOLVLM
from tests.support.tiny_models import families
from tests.support.tiny_models.families import TOKENS

SENTENCES = ["A fish swims.", "Zürich, naïvely UPPER and 日本語!", "", "The harbour was quiet that morning. " * 5]
TEXT = "I'LL don't: readFile(x), HTTPServer's 1234567 e.g.\n\n/path/to ...\r\n  naïve\t日本語 🙂<|im_end|> 1st  "
QUESTIONS = [("What is in this picture?", ["circle"], True), ("Describe both.", ["squares", "page"], False)]


def write(name, value):
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(item, separators=(',', ':'))}" for key, item in value.items())
    Path(__file__).with_name(name).write_text(f"{{\n{lines}\n}}\n")


def rounded(values, digits=4):
    return np.round(np.asarray(values, np.float64), digits).tolist()


def logprobs(logits, tokens):
    """Of each token but the first."""
    table = np.asarray(logits, np.float64)[: len(tokens) - 1]
    return rounded(table[np.arange(len(table)), tokens[1:]] - np.log(np.exp(table).sum(axis=1)))


def from_llama_cpp(root):
    from benchmarks.support.peer import Peer, llama
    from shoal.checkpoints.locate import locate

    cases = {"llama-cpp-python": llama.__version__}
    for name in families.IN_GGUF:
        peer = Peer(families.write_family_gguf(root / f"{name}.gguf", families.write_family(root / name, name)), 1)
        cases[name] = logprobs(peer.logits(TOKENS), TOKENS)
    cases["text"], cases["pre-tokenizers"] = TEXT, {}
    for pre in ("gpt-2", "smollm", "llama-bpe", "smaug-bpe", "dbrx", "qwen2", "tekken", "gpt-4o"):
        path = families.write_vocabulary(root / f"{pre}.gguf", locate(SMOL), pre)
        tokenizer = llama.Llama(str(path), vocab_only=True, verbose=False)
        cases["pre-tokenizers"][pre] = tokenizer.tokenize(TEXT.encode(), add_bos=False, special=True)
    write("families-llama-cpp.json", cases)


def from_transformers(root):
    import torch
    import transformers
    from sentence_transformers import SentenceTransformer

    torch.set_grad_enabled(False)
    cases = {"transformers": transformers.__version__}

    def load(kind, folder):
        model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
        assert not report["missing_keys"] and not report["unexpected_keys"], report
        return model.eval()

    for name in families.FAMILIES:
        model = load(transformers.AutoModelForCausalLM, families.write_family(root / name, name))
        cases[name] = logprobs(model(torch.tensor([TOKENS])).logits[0], TOKENS)
    for tower in ("clip", "siglip"):
        folder = families.write_llava(root / tower, tower)
        processor = getattr(transformers, {"clip": "CLIP", "siglip": "Siglip"}[tower] + "ImageProcessorPil")
        pixels = processor.from_pretrained(folder)(
            [pictures.draw("page"), pictures.draw("squares")], return_tensors="pt"
        )
        tokens = [256, *b"user\n", *[258] * 72, *b"Well?", 257, 10, 256, *b"assistant\n"]
        model = load(transformers.LlavaForConditionalGeneration, folder)
        cases[f"llava {tower}"] = logprobs(model(torch.tensor([tokens]), **pixels).logits[0], tokens)
    for pooling, normalised in (("mean_tokens", True), ("cls_token", False), ("max_tokens", True)):
        model = SentenceTransformer(str(families.write_bert(root / pooling, pooling, normalised)))
        cases[f"bert {pooling}"] = rounded(model.encode(SENTENCES))
    cases["sentences"] = SENTENCES
    cases["minilm"] = rounded(SentenceTransformer(MINILM).encode([*SENTENCES, SENTENCES[-1] * 10]))
    model, cases["smolvlm"] = load(transformers.AutoModelForImageTextToText, SMOLVLM), []
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    for text, names, splits in QUESTIONS:
        chat = [{"role": "user", "content": [*[{"type": "image"}] * len(names), {"type": "text", "text": text}]}]
        prompt, images = processor.apply_chat_template(chat, add_generation_prompt=True), map(pictures.draw, names)
        inputs = processor(text=prompt, images=[list(images)], do_image_splitting=splits, return_tensors="pt")
        tokens, length = (
            model.generate(**inputs, max_new_tokens=20, do_sample=False)[0].tolist(),
            inputs.input_ids.shape[1],
        )
        case = {"text": text, "pictures": names, "detail": "auto" if splits else "low", "prompt_tokens": length}
        cases["smolvlm"].append(case | {"tokens": tokens[length:], "answer": processor.decode(tokens[length:])})
    write("families.json", cases)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        (from_llama_cpp if "llama.cpp" in sys.argv else from_transformers)(Path(temporary))
