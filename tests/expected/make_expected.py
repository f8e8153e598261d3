"""Writes what transformers gives for the tests' inputs, so that the tests need no PyTorch.

From the repository's root, with torch, transformers, gguf and ml_dtypes installed:

    python -m tests.expected.make_expected
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers

from tests.support.models import SMOL, write_folder

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "Zürich, 12 345 people and one 🙂 walked",
    "The harbour was quiet that morning, and the boats lay still on the water. " * 12 + "Then",
]
CHATS = [
    [{"role": "user", "content": "Why is the sky blue?"}],
    [
        {"role": "system", "content": "Answer briefly."},
        {"role": "user", "content": "Name a fish."},
        {"role": "assistant", "content": "Cod."},
        {"role": "user", "content": "Another, in Français?"},
    ],
]
TEXTS = [
    "",
    " ",
    "Hello  world\n\n\t 2024 1,000.5",
    "naïve café 日本語 👩‍👩‍👧",
    "<|im_start|>user\nI'LL   don't<|im_end|>",
    "a  1",
]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
VARIANTS = {
    "grouped": {},
    "tied": {"tie_word_embeddings": True, "num_key_value_heads": 4},
    "odd sizes": {"hidden_size": 40, "intermediate_size": 50, "head_dim": 22, "num_key_value_heads": 1},
    "linear rope": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "llama3 rope": {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}},
}
BOS_TEMPLATE = "{{ bos_token }}{% for m in messages %}\n  {% if m.role %}[{{ m | tojson }}]{% endif %}\n{% endfor %}"


def load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def logprobs(model, tokens):
    """Of each token but the first."""
    table = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    return [round(value, 4) for value in table.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0].tolist()]


def greedy(model, prompt, **options):
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=32, do_sample=False, **options)[0].tolist()
    return {"prompt_tokens": prompt, "tokens": tokens[len(prompt) :], "logprobs": logprobs(model, tokens)}


def chat_tokens(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]


def write(name, value):
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(item)}" for key, item in value.items())
    Path(__file__).with_name(name).write_text(f'{{\n"transformers": "{transformers.__version__}",\n{lines}\n}}\n')


@torch.no_grad()
def main():
    # This class follows tokenizer.json, as llama.cpp does. AutoTokenizer's GPT-2 class drops its split at digits.
    model, tokenizer = load(SMOL), transformers.PreTrainedTokenizerFast.from_pretrained(SMOL)
    cases = [{"prompt": text} | greedy(model, tokenizer.encode(text)) for text in PROMPTS]
    cases += [{"prompt": chat} | greedy(model, chat_tokens(tokenizer, chat)) for chat in CHATS]
    penalised = greedy(model, tokenizer.encode(PROMPTS[3]), repetition_penalty=1.3)
    write("smollm2.json", {"greedy": cases, "penalised": penalised, "texts": [[t, tokenizer.encode(t)] for t in TEXTS]})
    with tempfile.TemporaryDirectory() as temporary:
        tokens = [index * 37 % 256 for index in range(100)]
        variants = {
            name: {"config": config, "logprobs": logprobs(load(write_folder(Path(temporary, name), **config)), tokens)}
            for name, config in VARIANTS.items()
        }
        folder = write_folder(Path(temporary, "bos"), template=BOS_TEMPLATE, adds_bos=True)
        chat = [{"role": "user", "content": "<é>"}]
        bos = {"template": BOS_TEMPLATE, "messages": chat}
        bos["tokens"] = chat_tokens(transformers.PreTrainedTokenizerFast.from_pretrained(folder), chat)
        write("tiny.json", {"tokens": tokens, "variants": variants, "bos": bos})


if __name__ == "__main__":
    main()
