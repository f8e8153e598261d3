"""Writes cases.json from llama.cpp's recorded tokenizer cases: `python make_cases.py LLAMA_CPP/models`.

A vocabulary keeps every token that occurs anywhere in the texts, not only those in the expected output, so a
tokenizer has the same wrong merges to choose from as in the full vocabulary.
"""

import json
import sys
from pathlib import Path

from gguf import GGUFReader, TokenType
from gguf.vocab import bytes_to_unicode

NAMES = ("gpt-2", "llama-spm", "phi-3")
PREFIX = "tokenizer.ggml."


def trimmed(path, texts):
    reader = GGUFReader(path)
    keys = {name.removeprefix(PREFIX): field.contents() for name, field in reader.fields.items() if PREFIX in name}
    if keys["model"] == "gpt2":
        spelled = "\0".join(text.encode().decode("latin-1").translate(bytes_to_unicode()) for text in texts)
        keys["merges"] = [merge for merge in keys["merges"] if merge.replace(" ", "") in spelled]
    else:
        spelled = "\0".join(f" {text}".replace(" ", "▁") for text in texts)
    kinds = keys["token_type"]
    ids = [i for i, token in enumerate(keys["tokens"]) if token in spelled or kinds[i] != TokenType.NORMAL]
    keys |= {name: [keys[name][i] for i in ids] for name in ("tokens", "token_type", "scores") if name in keys}
    keys |= {name: ids.index(value) for name, value in keys.items() if name.endswith("_token_id")}
    return {
        "architecture": reader.fields["general.architecture"].contents(),
        "metadata": {PREFIX + name: value for name, value in keys.items()},
        "original_ids": ids,
        "expected": [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()],
    }


if __name__ == "__main__":
    paths = {name: Path(sys.argv[1], f"ggml-vocab-{name}.gguf") for name in NAMES}
    (inputs,) = {Path(f"{path}.inp").read_bytes().decode() for path in paths.values()}
    texts = inputs.split("\n__ggml_vocab_test__\n")[:-1]
    cases = {"texts": texts, "vocabularies": {name: trimmed(path, texts) for name, path in paths.items()}}
    text = json.dumps(cases, ensure_ascii=False, separators=(",", ":"))
    Path(__file__).with_name("cases.json").write_text(text + "\n", encoding="utf-8")
