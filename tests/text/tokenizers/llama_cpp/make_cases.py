"""Writes cases.json and relabelled.json: `python make_cases.py LLAMA_CPP/models`.

It needs llama-cpp-python and tiktoken.

cases.json has llama.cpp's own recorded cases. relabelled.json has what llama.cpp gives for the same texts, and for
random ones, on Llama 3's vocabulary under the name of each pre-tokenizer for which it records none.

A vocabulary keeps every token that occurs anywhere in the texts, not only those in the expected output, so a
tokenizer has the same wrong merges to choose from as in the full vocabulary.
"""
# ruff: noqa: RUF001, SIM905

import json
import random
import sys
import tempfile
from pathlib import Path

import tiktoken
from gguf import GGUFReader, GGUFValueType, GGUFWriter, TokenType
from gguf.vocab import bytes_to_unicode
from llama_cpp import Llama

NAMES = ("gpt-2", "llama-spm", "phi-3", "qwen35", "gemma-4", "refact", "command-r", "deepseek-llm", "deepseek-coder")
RELABELLED = ("glm4", "lfm2", "dbrx", "granite-docling", "deepseek-v3", "gpt-4o", "tekken", "pixtral", "kimi-k2")
RELABELLED += ("falcon", "falcon3", "starcoder", "minicpm5", "laguna", "minimax-m2", "llama4", "modern-bert")
PREFIX = "tokenizer.ggml."
SEPARATOR = "\n__ggml_vocab_test__\n"

# For Kimi, llama.cpp ignores letter case and combining marks, and doesn't look whole pieces up. So its reference is
# tiktoken, with the pattern that Moonshot publishes.
KIMI = (
    r"[\p{Han}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
FRAGMENTS = [
    *"the get Element ById HTTP Server don 't 'S 'll _id .py // /* ); {} $ - ... 1 23 4567 3.14 ² ½ ٣".split(),
    *"été É Über привет Мир ΑΒγ 中文 的 〇 々 。 ひら カタ ー 한국 नमस्ते ไม้ مرحبا".split(),
    *"🙂 👩\u200d💻 € — \u0301 \u200b \0".split(),
    *(" ", " ", " ", "  ", "\t", "\n", "\n\n", "\r\n", "\u00a0", "\u3000"),
]


def random_texts(count):
    generator = random.Random(0)
    return ["".join(generator.choices(FRAGMENTS, k=20)) for _ in range(count)]


def read_keys(path):
    fields = GGUFReader(path).fields
    keys = {name.removeprefix(PREFIX): field.contents() for name, field in fields.items() if PREFIX in name}
    return fields["general.architecture"].contents(), keys


def write_keys(path, keys):
    writer = GGUFWriter(path, "llama")
    for key, value in keys.items():
        kind = GGUFValueType.UINT32 if key.endswith("_token_id") else GGUFValueType.get_type(value)
        writer.add_key_value(PREFIX + key, value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def trimmed(architecture, keys, texts):
    if keys["model"] == "gpt2":
        spelled = "\0".join(text.encode().decode("latin-1").translate(bytes_to_unicode()) for text in texts)
    else:
        spelled = "\0".join(f" {text}".replace(" ", "▁") for text in texts)
    if "merges" in keys:
        keys = {name: value for name, value in keys.items() if name != "scores"}
        keys["merges"] = [merge for merge in keys["merges"] if merge.replace(" ", "") in spelled]
    kinds = keys["token_type"]
    ids = [
        i
        for i, token in enumerate(keys["tokens"])
        if token in spelled or (kinds[i] != TokenType.NORMAL and not token.startswith(("[PAD1", "<|reserved")))
    ]
    keys = keys | {name: [keys[name][i] for i in ids] for name in ("tokens", "token_type", "scores") if name in keys}
    keys |= {name: ids.index(value) for name, value in keys.items() if name.endswith("_token_id")}
    metadata = {PREFIX + name: value for name, value in keys.items()}
    return {"architecture": architecture, "metadata": metadata, "original_ids": ids}


def read_texts(path):
    return Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)


def recorded(path, shared_texts):
    texts = read_texts(path)
    assert texts[: len(shared_texts)] == shared_texts
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    return trimmed(*read_keys(path), texts) | {"more_texts": texts[len(shared_texts) :], "expected": expected}


def llama_cpp_encoder(keys):
    with tempfile.TemporaryDirectory() as folder:
        model = Llama(str(write_keys(Path(folder, "vocabulary.gguf"), keys)), vocab_only=True, verbose=False)
    return lambda text: model.tokenize(text.encode(), add_bos=False)


def kimi_encoder(keys):
    byte_of = {ord(character): byte for byte, character in bytes_to_unicode().items()}
    ranks = {token.translate(byte_of).encode("latin-1"): i for i, token in enumerate(keys["tokens"][:128_000])}
    return tiktoken.Encoding("", pat_str=KIMI, mergeable_ranks=ranks, special_tokens={}).encode


def relabelled(path, shared_texts):
    (architecture, keys), more_texts, expected = read_keys(path), random_texts(24), {}
    for pre in RELABELLED:
        encode = kimi_encoder(keys) if pre == "kimi-k2" else llama_cpp_encoder(keys | {"pre": pre})
        expected[pre] = list(map(encode, shared_texts + more_texts))
    return trimmed(architecture, keys, shared_texts + more_texts) | {"more_texts": more_texts, "expected": expected}


def write(name, cases):
    text = json.dumps(cases, ensure_ascii=False, separators=(",", ":"))
    Path(__file__).with_name(name).write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    paths = {name: Path(sys.argv[1], f"ggml-vocab-{name}.gguf") for name in (*NAMES, "llama-bpe")}
    texts = read_texts(paths["gpt-2"])
    write("cases.json", {"texts": texts, "vocabularies": {name: recorded(paths[name], texts) for name in NAMES}})
    write("relabelled.json", relabelled(paths["llama-bpe"], texts))
