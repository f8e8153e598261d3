"""GGUF files of random Q4_0 weights at published shapes. Only routing depends on the values."""

import json
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import NormalDist

import gguf
import numpy as np
from gguf.vocab import bytes_to_unicode

from shoal.checkpoints.locate import locate
from tests.support.models import SMOL, add_tokenizer, finish_gguf, random_blocks

LLAMA3_TOKENIZER = "HuggingFaceTB/SmolLM3-3B"  # which has Llama 3's vocabulary, and needs no licence to be accepted

_Q4_0 = gguf.GGMLQuantizationType.Q4_0
_ROUTER_SPREAD = 0.28

Shapes = dict[str, tuple[int, ...]]


def write_qwen35_2b(path: Path) -> None:
    width, inner, heads, kv_heads, head_size, linear_heads, state = 2048, 6144, 8, 2, 256, 16, 128
    keys = {"block_count": 24, "context_length": 262144, "embedding_length": width, "feed_forward_length": inner}
    keys |= {"attention.head_count": heads, "attention.head_count_kv": kv_heads, "full_attention_interval": 4}
    keys |= {"attention.key_length": head_size, "attention.value_length": head_size, "rope.dimension_count": 64}
    keys |= {
        "rope.freq_base": 1e7,
        "rope.dimension_sections": [11, 11, 10, 0],
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    keys |= {"ssm.conv_kernel": 4, "ssm.state_size": state, "ssm.inner_size": linear_heads * state}
    keys |= {"ssm.group_count": linear_heads, "ssm.time_step_rank": linear_heads}
    shared = {"attn_norm": (width,), "post_attention_norm": (width,)}
    shared |= {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    attention = {"attn_q": (2 * heads * head_size, width), "attn_output": (width, heads * head_size)}
    attention |= {f"attn_{each}": (kv_heads * head_size, width) for each in "kv"}
    attention |= {f"attn_{each}_norm": (head_size,) for each in "qk"}
    delta = {"attn_qkv": (3 * linear_heads * state, width), "attn_gate": (linear_heads * state, width)}
    delta |= {
        "ssm_conv1d": (3 * linear_heads * state, 4),
        "ssm_norm": (state,),
        "ssm_out": (width, linear_heads * state),
    }
    delta |= {"ssm_alpha": (linear_heads, width), "ssm_beta": (linear_heads, width)}
    shapes: Shapes = {"token_embd.weight": (248320, width), "output_norm.weight": (width,)}
    for layer in range(24):
        is_attention = layer % 4 == 3
        shapes |= {
            f"blk.{layer}.{name}.weight": shape
            for name, shape in (shared | (attention if is_attention else delta)).items()
        }
        shapes |= {} if is_attention else {f"blk.{layer}.{name}": (linear_heads,) for name in ("ssm_a", "ssm_dt.bias")}
    _write(path, "qwen35", keys, shapes)


def write_qwen4_moe(path: Path) -> None:
    """Four of Qwen3.8-Flash-Next's 48 layers, with a twelfth of its vocabulary and a thousandth of its n-gram table.

    A token's embedding outweighs the layers' outputs, or all tokens would choose the same experts and keys. Attention
    is the third layer, since in the last one Shoal would skip most of a prompt's queries.
    """
    width, inner, heads, size, experts, streams, rank, vocabulary = 2560, 640, 24, 256, 512, 4, 320, 20480
    wide, keys_width, values_width, ngram_rows = streams * width, 16 * 128, 48 * 128, 20000
    keys = {"block_count": 4, "context_length": 262144, "embedding_length": width, "full_attention_interval": 3}
    keys |= {"attention.head_count": heads, "attention.head_count_kv": 2, "attention.layer_norm_rms_epsilon": 1e-6}
    keys |= {"attention.key_length": size, "attention.value_length": size, "rope.dimension_count": 64}
    keys |= {"rope.freq_base": 1e7, "rope.dimension_sections": [11, 11, 10, 0], "ssm.conv_kernel": 4}
    keys |= {"ssm.state_size": 128, "ssm.inner_size": values_width, "ssm.group_count": 16, "ssm.time_step_rank": 48}
    keys |= {"expert_count": experts, "expert_used_count": 10, "expert_feed_forward_length": inner}
    keys |= {"expert_shared_feed_forward_length": inner, "attention.compress_ratios": [0, 0, 4, 0]}
    keys |= {"hyper_connection.count": streams, "hyper_connection.low_rank": rank, "attention.indexer.top_k": 2048}
    keys |= {"attention.indexer.head_count": 4, "attention.indexer.key_length": 128, "ple.layers": [1]}
    keys |= {"ple.ngram_size": 3, "ple.heads_per_ngram": 8, "ple.conv_kernel": 4, "ple.eos_token_id": 0}
    out, rng = _writer(path, "qwen4exp", keys | {"embedding_length_per_layer_input": 160}), np.random.default_rng(0)
    hashing = {"layer_multipliers": [23703573157769, 20109073645365, 8052911324071]}
    hashing |= {"head_offsets": [ngram_rows * head for head in range(16)]}
    hashing |= {"head_vocab_sizes": [ngram_rows - 2 * head - 1 for head in range(16)]}
    for name, values in hashing.items():
        out.add_key_value(f"qwen4exp.ple.{name}", values, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
    _add_tokenizer(out, vocabulary)

    def mixer(stem: str) -> Shapes:
        return {f"{stem}_norm": (wide,), f"{stem}_down": (rank, wide), f"{stem}_up": (wide, rank)}

    shared = mixer("hc_attn") | mixer("hc_ffn") | dict.fromkeys(["hc_attn_inject", "hc_ffn_inject"], (streams, wide))
    shared |= {"ffn_gate_inp": (experts, width), "ffn_gate_inp_shexp": (width,)}
    for role, shape in {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}.items():
        shared |= {f"ffn_{role}_exps": (experts, *shape), f"ffn_{role}_shexp": shape}
    attention = {"attn_q": (2 * heads * size, width), "attn_output": (width, heads * size)}
    attention |= {"indexer.q_proj": (512, width), "indexer.k_proj": (128, width)}
    attention |= {f"attn_{x}": (2 * size, width) for x in "kv"} | {f"attn_{x}_norm": (size,) for x in "qk"}
    attention |= {f"indexer.{x}_norm": (128,) for x in "qk"}
    delta = {"attn_qkv": (2 * keys_width + values_width, width), "attn_gate": (values_width, width)}
    delta |= {"ssm_conv1d": (2 * keys_width + values_width, 4), "ssm_norm": (128,), "ssm_out": (width, values_width)}
    delta |= {"ssm_alpha": (48, width), "ssm_beta": (48, width)}
    memory = {"ple_key": (wide, width), "ple_value": (width, width), "ple_conv1d": (wide, 4)}
    memory |= {f"ple_norm_{x}": (wide,) for x in ("key", "query", "conv")}
    shapes = mixer("output_hc") | dict.fromkeys(["token_embd", "output"], (vocabulary, width))
    shapes["per_layer_token_embd"] = 16 * ngram_rows, 160
    for layer, own in enumerate([delta, delta | memory, attention, delta]):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in (shared | own).items()}
        for name, value in {"ssm_a": -0.1, "ssm_dt.bias": 0}.items() if own is not attention else ():
            out.add_tensor(f"blk.{layer}.{name}", np.full(48, value, np.float32))
    quantised = cache(partial(_random_q4_0, rng))
    for name, shape in shapes.items():
        if "norm" in name:
            out.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        elif "gate_inp" in name or "conv1d" in name:
            out.add_tensor(f"{name}.weight", rng.standard_normal(shape, np.float32) * np.float32(shape[-1] ** -0.5))
        else:
            out.add_tensor(
                f"{name}.weight", quantised(shape, shape[-1] ** 0.5 if "embd" in name else 1), raw_dtype=_Q4_0
            )
    finish_gguf(out)


def write_qwen3_30b_a3b(path: Path, layers: int = 4) -> None:
    """A few of its 48 layers, with a third of its vocabulary."""
    keys, layer = _qwen3_30b_a3b(layers)
    _write(path, "qwen3moe", keys, _stacked(layer, layers, vocabulary=49152))


def write_unevenly_routed(path: Path, layers: int, *, real_tokens: bool = True) -> None:
    """Qwen3-30B-A3B's layers with SmolLM2's vocabulary. They share their weights, except for the routers.

    A router's rows have log-normal lengths, so a quarter of the experts get half of the tokens. A token's embedding
    outweighs any one layer's output, or all tokens would drift to one hidden state and choose the same experts.
    """
    (keys, shapes), rng = _qwen3_30b_a3b(layers), np.random.default_rng(0)
    out, (experts, width) = _writer(path, "qwen3moe", keys), shapes.pop("ffn_gate_inp")
    if real_tokens:
        add_tokenizer(out, locate(SMOL, weights=False), "smollm", 2)
    else:
        _add_tokenizer(out, 49152)
    gains = {"attn_output": 0.5 * layers**-0.5, "ffn_down_exps": 4 * layers**-0.5}
    layer = {
        name: _random_q4_0(rng, shape, gains.get(name, 1)) if len(shape) > 1 else np.ones(shape, np.float32)
        for name, shape in shapes.items()
    }
    tensors = {"token_embd": _random_q4_0(rng, (49152, width), width**0.5), "output": _random_q4_0(rng, (49152, width))}
    tensors["output_norm"] = layer["attn_norm"]
    lengths = np.exp([_ROUTER_SPREAD * NormalDist().inv_cdf((each + 0.5) / experts) for each in range(experts)])
    for index in range(layers):
        router = rng.standard_normal((experts, width)) * rng.permutation(lengths)[:, None] * width**-0.5
        tensors |= {f"blk.{index}.{name}": each for name, each in layer.items()}
        tensors[f"blk.{index}.ffn_gate_inp"] = router.astype(np.float32)
    for name, data in tensors.items():
        out.add_tensor(f"{name}.weight", data, raw_dtype=_Q4_0 if data.dtype == np.uint8 else None)
    finish_gguf(out)


def _qwen3_30b_a3b(layers: int) -> tuple[dict[str, object], Shapes]:
    width, inner, heads, kv_heads, head_size, experts = 2048, 768, 32, 4, 128, 128
    keys = {"block_count": layers, "context_length": 40960, "embedding_length": width, "feed_forward_length": 6144}
    keys |= {"attention.head_count": heads, "attention.head_count_kv": kv_heads, "rope.freq_base": 1e6}
    keys |= {"attention.key_length": head_size, "attention.value_length": head_size}
    keys |= {"expert_count": experts, "expert_used_count": 8, "expert_feed_forward_length": inner}
    keys |= {"attention.layer_norm_rms_epsilon": 1e-6}
    layer = {"attn_norm": (width,), "ffn_norm": (width,), "ffn_gate_inp": (experts, width)}
    layer |= {"attn_q": (heads * head_size, width), "attn_output": (width, heads * head_size)}
    layer |= {f"attn_{each}": (kv_heads * head_size, width) for each in "kv"}
    layer |= {f"attn_{each}_norm": (head_size,) for each in "qk"}
    layer |= {f"ffn_{each}_exps": (experts, inner, width) for each in ("gate", "up")}
    layer |= {"ffn_down_exps": (experts, width, inner)}
    return keys, layer


def write_llama32(path: Path, width: int = 2048, layers: int = 16, *, real_tokens: bool = False) -> None:
    """Llama-3.2-1B, unless it is given another width or depth."""
    inner, heads, kv_heads = 4 * width, width // 64, width // 256
    keys = {"block_count": layers, "context_length": 131072, "embedding_length": width, "feed_forward_length": inner}
    keys |= {"attention.head_count": heads, "attention.head_count_kv": kv_heads, "rope.freq_base": 5e5}
    keys |= {"attention.layer_norm_rms_epsilon": 1e-5}
    layer = {"attn_norm": (width,), "ffn_norm": (width,), "attn_q": (width, width), "attn_output": (width, width)}
    layer |= {f"attn_{each}": (width // heads * kv_heads, width) for each in "kv"}
    layer |= {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    _write(path, "llama", keys, _stacked(layer, layers, vocabulary=128256), real_tokens=real_tokens)


def write_llama31_8b(path: Path, layers: int = 32) -> None:
    """In Q4_K_M's mix: Q6_K for the output, and for half of the value and down projections."""
    width, inner, vocabulary, rng = 4096, 14336, 128256, np.random.default_rng(0)
    keys = {"block_count": layers, "context_length": 131072, "embedding_length": width, "feed_forward_length": inner}
    keys |= {"attention.head_count": 32, "attention.head_count_kv": 8, "rope.freq_base": 5e5}
    out, blocks = (
        _writer(path, "llama", keys | {"attention.layer_norm_rms_epsilon": 1e-5}),
        cache(partial(random_blocks, rng)),
    )
    _add_tokenizer(out, vocabulary)
    matrices = {
        "attn_q": (width, width),
        "attn_k": (1024, width),
        "attn_v": (1024, width),
        "attn_output": (width, width),
    }
    matrices |= {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    tensors = {"token_embd": ("Q4_K", vocabulary, width), "output": ("Q6_K", vocabulary, width)}
    for index, (name, shape) in product(range(layers), matrices.items()):
        tensors[f"blk.{index}.{name}"] = "Q6_K" if index % 2 and name in ("attn_v", "ffn_down") else "Q4_K", *shape
    for name, (format, *shape) in tensors.items():
        out.add_tensor(f"{name}.weight", blocks(format, *shape), raw_dtype=gguf.GGMLQuantizationType[format])
    for name in ["output", *(f"blk.{index}.{each}" for index in range(layers) for each in ("attn", "ffn"))]:
        out.add_tensor(f"{name}_norm.weight", np.ones(width, np.float32))
    finish_gguf(out)


# By the name that `gguf_file` knows each under.
WRITERS = {
    "Llama-3.2-1B-Q4_0": write_llama32,
    # A step is so short that the work on its logits shows.
    "Llama-3.2-sliver-Q4_0": partial(write_llama32, width=512, layers=2, real_tokens=True),
    "Llama-3.1-8B-Q4_K_M": write_llama31_8b,
    "Qwen3-30B-A3B-whole-Q4_0": partial(write_unevenly_routed, layers=48, real_tokens=False),
    "Qwen4-MoE-Q4_0": write_qwen4_moe,
    "Qwen3.5-2B-Q4_0": write_qwen35_2b,
    "Qwen3-30B-A3B-Q4_0": write_qwen3_30b_a3b,
    "Qwen3-30B-A3B-1-layer-Q4_0": partial(write_qwen3_30b_a3b, layers=1),
}


def _stacked(layer: Shapes, layers: int, vocabulary: int) -> Shapes:
    (width,) = layer["attn_norm"]
    shapes: Shapes = {"token_embd.weight": (vocabulary, width), "output_norm.weight": (width,)}
    return shapes | {f"blk.{index}.{name}.weight": shape for index in range(layers) for name, shape in layer.items()}


def _writer(path: Path, architecture: str, keys: dict[str, object], *, use_temp_file: bool = False) -> gguf.GGUFWriter:
    out = gguf.GGUFWriter(path, architecture, use_temp_file=use_temp_file)
    for key, value in keys.items():
        {int: out.add_uint32, float: out.add_float32, list: out.add_array}[type(value)](f"{architecture}.{key}", value)
    return out


def _write(
    path: Path, architecture: str, keys: dict[str, object], shapes: Shapes, *, real_tokens: bool = False
) -> None:
    out, rng = _writer(path, architecture, keys, use_temp_file=True), np.random.default_rng(0)
    fragments: list[int] = []
    if real_tokens:
        fragments = _add_llama3_tokenizer(out)
    else:
        _add_tokenizer(out, shapes["token_embd.weight"][0])
    for name, shape in shapes.items():
        if len(shape) == 1:
            out.add_tensor(name, rng.uniform(0.5, 1.5, shape).astype(np.float32) * (-0.1 if "ssm_a" in name else 1))
        elif "conv1d" in name or "gate_inp" in name:
            out.add_tensor(name, rng.standard_normal(shape, np.float32) * shape[-1] ** -0.5)
        else:
            blocks = _random_q4_0(rng, shape)
            if name == "token_embd.weight":
                blocks[fragments] = 0  # so that no answer is broken UTF-8, on which ik_llama.cpp's server fails
            out.add_tensor(name, blocks, raw_dtype=_Q4_0)
    finish_gguf(out)


def _random_q4_0(rng: np.random.Generator, shape: tuple[int, ...], gain: float = 1) -> np.ndarray:
    """Rows of length `gain`. A block is a float16 scale and 32 codes of deviation 4.6."""
    blocks = rng.integers(0, 1 << 16, (*shape[:-1], shape[-1] // 32, 9), np.uint16)
    blocks[..., 0] = blocks[..., 0] & 0x8000 | np.float16(gain * shape[-1] ** -0.5 / 4.6).view(np.uint16)
    return blocks.view(np.uint8).reshape(*shape[:-1], -1)


def _add_llama3_tokenizer(out: gguf.GGUFWriter) -> list[int]:
    """Returns the tokens that have part of a character."""
    tokenizer = json.loads((locate(LLAMA3_TOKENIZER, weights=False) / "tokenizer.json").read_bytes())
    model, added = tokenizer["model"], [token["content"] for token in tokenizer["added_tokens"]]
    tokens = [*sorted(model["vocab"], key=model["vocab"].get), *added]
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("llama-bpe")
    out.add_token_list(tokens)
    out.add_token_types([gguf.TokenType.NORMAL] * len(model["vocab"]) + [gguf.TokenType.CONTROL] * len(added))
    out.add_token_merges([" ".join(pair) for pair in model["merges"]])
    out.add_bos_token_id(tokens.index("<|begin_of_text|>"))
    out.add_eos_token_id(tokens.index("<|end_of_text|>"))
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    texts = (bytes(map(byte_of.get, token)).decode(errors="replace") for token in tokens)
    return [token for token, text in enumerate(texts) if "\ufffd" in text]


def _add_tokenizer(out: gguf.GGUFWriter, size: int) -> None:
    """A token for each byte, and made-up words for the rest."""
    tokens = ["<|endoftext|>", *bytes_to_unicode().values(), "Ġa"]
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list([*tokens, *(f"Ġword{index}" for index in range(len(tokens), size))])
    out.add_token_types([gguf.TokenType.CONTROL] + [gguf.TokenType.NORMAL] * (size - 1))
    out.add_token_merges(["Ġ a"])
    out.add_bos_token_id(0)
    out.add_eos_token_id(0)
