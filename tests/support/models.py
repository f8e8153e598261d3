"""Checkpoints for tests, written with the formats' own libraries and none of Shoal's code."""

import json
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors.numpy import load_file, save_file

from shoal.checkpoints.blocks import GGUF_TYPES, block_shape

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIALS = ["<|im_start|>", "<|im_end|>", "<s>"]  # ids 256, 257 and 258; below them, a token is its byte
END = 257

# Where each block format keeps its float16 factors, and roughly how large a weight is for a factor of 1.
_FACTORS = {
    "FP4": ((0, 2), 6),
    "Q1_0": ((0,), 1),
    "Q2_0": ((0,), 1.2),
    "Q4_0": ([0], 4),
    "Q4_1": ([0, 2], 8),
    "Q5_0": ([0], 8),
    "Q5_1": ([0, 2], 16),
    "Q8_0": ([0], 64),
    "Q4_K": ([0, 2], 300),
    "Q5_K": ([0, 2], 600),
    "Q6_K": ([208], 1200),
    "IQ4_NL": ([0], 64),
    "IQ4_XS": ([0], 1200),
    "Q2_K": ([80, 82], 16),
    "Q3_K": ([108], 40),
    "IQ1_S": ([0], 7),
    "IQ1_M": ([], 7),
    "IQ2_XXS": ([0], 50),
    "IQ2_XS": ([0], 50),
    "IQ2_S": ([0], 50),
    "IQ3_XXS": ([0], 150),
    "IQ3_S": ([0], 150),
    "TQ2_0": ([64], 1),
}


def write_folder(folder, *, seed=0, template=CHATML, adds_bos=False, dtype=np.float32, sharded=False, **overrides):
    """A tiny llama with seeded random weights and a tokenizer of single bytes."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 260,
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "eos_token_id": END,
    } | overrides
    width, inner = config["hidden_size"], config["intermediate_size"]
    size = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    shapes = {"model.embed_tokens": (config["vocab_size"], width), "model.norm": (width,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = (config["vocab_size"], width)
    layer = {"input_layernorm": (width,), "post_attention_layernorm": (width,), "self_attn.o_proj": (width, queries)}
    layer |= {f"self_attn.{name}_proj": (rows, width) for name, rows in zip("qkv", (queries, keys, keys), strict=True)}
    layer |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    shapes |= {f"model.layers.{i}.{name}": s for i in range(config["num_hidden_layers"]) for name, s in layer.items()}
    rng = np.random.default_rng(seed)
    tensors = {
        f"{name}.weight": (rng.uniform(-2, 2, s) / s[1] ** 0.5 if len(s) == 2 else rng.uniform(0.5, 1.5, s)).astype(
            dtype
        )
        for name, s in shapes.items()
    }
    if sharded:  # a file for each layer, one for the embedding and one for the rest
        files = {
            name: f"part-{name.split('.')[2] if '.layers.' in name else 'embed' in name}.safetensors"
            for name in tensors
        }
        for file in set(files.values()):
            save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    else:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return write_tokenizer(folder, template, adds_bos)


def write_tokenizer(folder, template=CHATML, adds_bos=False):
    folder.mkdir(parents=True, exist_ok=True)
    names = {"bos_token": "<s>", "eos_token": "<|im_end|>", "chat_template": template}
    for name, value in {"tokenizer": _tokenizer(adds_bos), "tokenizer_config": names}.items():
        (folder / f"{name}.json").write_text(json.dumps(value))
    return folder


def _tokenizer(adds_bos):
    shifted = iter(range(256, 512))
    letters = [chr(b if 32 < b < 127 or (160 < b != 173) else next(shifted)) for b in range(256)]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    framed = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    bos = {
        "type": "TemplateProcessing",
        "single": framed,
        "pair": [*framed, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [258], "tokens": ["<s>"]}},
    }
    vocabulary = {token: index for index, token in enumerate([*letters, *SPECIALS, "ĠĠ"])}
    return {
        "version": "1.0",
        "added_tokens": [{"id": 256 + i, "content": s, "special": True, **flags} for i, s in enumerate(SPECIALS)],
        "pre_tokenizer": as_bytes,
        "post_processor": bos if adds_bos else None,
        "decoder": as_bytes,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": ["Ġ Ġ"]},
    }


def random_blocks(rng, format, rows, columns):
    """Rows in a block format with every bit random but the factors, so that no field goes untested."""
    values, size = block_shape(format)
    blocks = rng.integers(0, 256, (rows, columns // values, size), np.uint8)
    if format == "MXFP4":  # its factor is 2 ** (a byte - 128), and a weight is about 6 times that
        blocks[..., 0] = round(128 - np.log2(6 * columns**0.5)) + rng.integers(-2, 2, blocks.shape[:2])
        return blocks.reshape(rows, -1)
    offsets, magnitude = _FACTORS[format]

    def factors():
        return (rng.uniform(-1.5, 1.5, (*blocks.shape[:2], 1)) / (magnitude * columns**0.5)).astype(np.float16)

    for offset in offsets:
        blocks[..., offset : offset + 2] = factors().view(np.uint8)
    if format == "IQ1_M":  # its factor is the top nibbles of four words
        nibbles = factors().view(np.uint16) >> np.uint16([0, 4, 8, 12]) & 15
        blocks[..., 49::2] = blocks[..., 49::2] & 15 | nibbles << 4
    return blocks.reshape(rows, -1)


def write_gguf(path, folder, format="F16", *, pre="gpt-2", architecture="llama", parts_of=0):
    """A folder's model as GGUF. `format` may be a function of the tensor's name; block formats get random weights."""
    config = json.loads((folder / "config.json").read_text())
    out = gguf.GGUFWriter(path, architecture, split_max_tensors=parts_of)
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    out.add_block_count(config["num_hidden_layers"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(heads["q_proj"])
    out.add_head_count_kv(heads["k_proj"])
    out.add_rope_freq_base(config["rope_theta"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    add_tokenizer(out, folder, pre, config["eos_token_id"])
    names, rng = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"]), np.random.default_rng(1)
    for name, stored in sorted(load_file(folder / "model.safetensors").items()):
        tensor, target = stored.astype(np.float32), names.get_name(name, try_suffixes=(".weight",))
        if count := heads.get(name.split(".")[-2]):
            tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        kind = "F32" if tensor.ndim == 1 else format(target) if callable(format) else format
        if kind == "FP4":  # which is NVFP4 in a file
            data = rng.integers(0, 256, (tensor.size // 64, 36), np.uint8)
            data[:, :4] = rng.integers(48, 64, (len(data), 4))  # 0.5 to 2
            add_blocks(out, target, data, "NVFP4", tensor.shape)
            out.add_tensor(target.replace(".weight", ".scale"), np.float32([0.3 / tensor.shape[1] ** 0.5]))
        elif kind in _FACTORS:
            add_blocks(out, target, random_blocks(rng, kind, *tensor.shape), kind, tensor.shape)
        else:
            raw = gguf.GGMLQuantizationType[kind]
            out.add_tensor(target, gguf.quantize(tensor, raw), raw_dtype=raw)
    finish_gguf(out)
    return Path(path)


def add_blocks(out, name, data, format, shape):
    """Also for the types that the `gguf` package doesn't know."""
    (number,) = (number for number, each in GGUF_TYPES.items() if each == format)
    out.add_tensor(name, data.view(np.int8), raw_shape=shape, raw_dtype=number)


def finish_gguf(out):
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def add_tokenizer(out, folder, pre, end):
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre(pre)
    out.add_token_list(tokens)
    out.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    out.add_token_merges(tokenizer["model"]["merges"])
    out.add_eos_token_id(end)
    out.add_chat_template(json.loads((folder / "tokenizer_config.json").read_text())["chat_template"])
