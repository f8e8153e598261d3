"""A tiny checkpoint of each family with seeded random weights, in safetensors and GGUF. No Shoal code is used."""

import json
import math

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.models import CHATML, add_tokenizer, finish_gguf, write_folder

TOKENS = [index * 37 % 256 for index in range(200)]  # past every window, and a 128-position segment

_LONG = {
    "type": "longrope",
    "short_factor": [1 + index / 20 for index in range(12)],
    "long_factor": [1 + index / 2 for index in range(12)],
}
_PHI = {"model_type": "phi3", "pad_token_id": 0, "bos_token_id": 258}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "head_dim": 32}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# The mixtures have seeds that leave no near tie in routing, which the rounding of the KV could tip.
FAMILIES = {
    "llama 3": {"rope_scaling": _LLAMA3 | {"original_max_position_embeddings": 64}},
    "llama with biases": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"model_type": "mistral", "sliding_window": None},
    "mistral with a window": {"model_type": "mistral", "sliding_window": 24},
    "mixtral": {"model_type": "mixtral", "seed": 4, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True, "sliding_window": 24},
    "qwen2 with a window": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 24,
        "max_window_layers": 1,
    },
    "qwen2 with yarn": {
        "model_type": "qwen2",
        "max_position_embeddings": 256,
        "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
    "qwen3 moe": {"model_type": "qwen3_moe", "seed": 4, "norm_topk_prob": True, **_EXPERTS},
    "qwen3 moe with a dense layer": {"model_type": "qwen3_moe", "seed": 1, "mlp_only_layers": [0], **_EXPERTS},
    "gemma 3": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 7,
        "head_dim": 32,
        "query_pre_attn_scalar": 32,
        "sliding_window": 24,
        "rope_theta": 1e6,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "tie_word_embeddings": True,
    },
    "phi-3 with a window": _PHI | {"sliding_window": 24},
    "phi-4 mini": _PHI
    | {
        "hidden_size": 128,
        "partial_rotary_factor": 0.75,
        "rope_scaling": _LONG,
        "original_max_position_embeddings": 256,
    },
    "phi-4 mini, long": _PHI
    | {
        "hidden_size": 128,
        "partial_rotary_factor": 0.75,
        "rope_scaling": _LONG,
        "original_max_position_embeddings": 64,
    },
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 5, "pad_token_id": 0, "bos_token_id": 258},
}
# GGUF can't express the other variants, or llama.cpp ignores their settings.
IN_GGUF = [name for name in FAMILIES if "window" not in name and "dense" not in name]


def context_of(name):
    return 1024 if "long" in name else 256


def write_family(folder, name, **overrides):
    """Starts from a llama's tensors, and renames and adds to them."""
    folder = write_folder(folder, **FAMILIES[name] | overrides)
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    kind, width, rng = config["model_type"], config["hidden_size"], np.random.default_rng(2)
    for index in range(config["num_hidden_layers"]):
        layer, attention = f"model.layers.{index}.", f"model.layers.{index}.self_attn."
        biased = [
            f"{attention}{x}_proj"
            for x in ("qkv" if kind == "qwen2" else "qkvo" if config.get("attention_bias") else "")
        ]
        for stem in biased + [f"{layer}mlp.{x}_proj" for x in ("gate", "up", "down") if config.get("mlp_bias")]:
            tensors[f"{stem}.bias"] = rng.uniform(-1, 1, len(tensors[f"{stem}.weight"]))
        if kind in ("qwen3", "qwen3_moe", "gemma3_text"):
            tensors |= {f"{attention}{x}_norm.weight": rng.uniform(0.5, 1.5, config["head_dim"]) for x in "qk"}
        if kind == "gemma3_text":
            tensors |= {
                f"{layer}{x}_feedforward_layernorm.weight": rng.uniform(0.5, 1.5, width) for x in ("pre", "post")
            }
        if kind == "phi3":
            for stem, joined, parts in ((attention, "qkv", "qkv"), (f"{layer}mlp.", "gate_up", ("gate", "up"))):
                tensors[f"{stem}{joined}_proj.weight"] = np.vstack(
                    [tensors.pop(f"{stem}{x}_proj.weight") for x in parts]
                )
        if kind in ("mixtral", "qwen3_moe") and index not in config.get("mlp_only_layers", ()):
            module, names = ("mlp", ("gate_proj", "up_proj", "down_proj"))
            if kind == "mixtral":
                module, names = "block_sparse_moe", ("w1", "w3", "w2")
            count = config.get("num_experts") or config["num_local_experts"]
            inner = config.get("moe_intermediate_size", config["intermediate_size"])
            tensors = {key: value for key, value in tensors.items() if not key.startswith(f"{layer}mlp.")}
            tensors[f"{layer}{module}.gate.weight"] = matrix(rng, count, width)
            for expert in range(count):
                for part, shape in zip(names, ((inner, width), (inner, width), (width, inner)), strict=True):
                    tensors[f"{layer}{module}.experts.{expert}.{part}.weight"] = matrix(rng, *shape)
    if kind == "gemma3_text":
        tensors = {key: value - (value.ndim == 1) for key, value in tensors.items()}
    save(folder, tensors)
    return folder


def matrix(rng, rows, columns):
    return rng.uniform(-2, 2, (rows, columns)) / columns**0.5


def save(folder, tensors, **files):
    save_file(
        {key: value.astype(np.float32) for key, value in tensors.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    for name, value in files.items():
        (folder / f"{name}.json").parent.mkdir(exist_ok=True)
        (folder / f"{name}.json").write_text(json.dumps(value))


def write_family_gguf(path, folder):
    """As llama.cpp's converter writes it, in F32."""
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    kind, layers, heads = config["model_type"], config["num_hidden_layers"], config["num_attention_heads"]
    name = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}.get(kind, kind)
    out, size = gguf.GGUFWriter(path, name), config.get("head_dim", config["hidden_size"] // heads)
    out.add_block_count(layers)
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(heads)
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_key_length(size)
    out.add_value_length(size)
    out.add_rope_freq_base(config["rope_theta"])
    out.add_rope_dimension_count(int(size * config.get("partial_rotary_factor", 1)))
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    _add_scaling(out, config, size)
    add_tokenizer(out, folder, "gpt-2", config["eos_token_id"])
    if name in ("gemma3", "phi3"):
        out.add_sliding_window(config.get("sliding_window", 0))
    if experts := config.get("num_experts") or config.get("num_local_experts"):
        out.add_expert_count(experts)
        out.add_expert_used_count(config["num_experts_per_tok"])
        if "moe_intermediate_size" in config:
            out.add_expert_feed_forward_length(config["moe_intermediate_size"])
        for key in [key for key in tensors if ".experts.0." in key]:
            stack = np.stack([tensors.pop(key.replace(".experts.0.", f".experts.{each}.")) for each in range(experts)])
            part = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}.get(key.split(".")[-2], key.split(".")[-2])
            tensors[f"model.layers.{key.split('.')[2]}.mlp.experts.{part}.weight"] = stack
    architecture = next(key for key, value in gguf.MODEL_ARCH_NAMES.items() if value == name)
    names, turned = (
        gguf.get_tensor_name_map(architecture, layers),
        {"q_proj": heads, "k_proj": config["num_key_value_heads"]},
    )
    for key, tensor in sorted(tensors.items()):
        if name in ("llama", "smollm3") and (count := turned.get(key.split(".")[-2])):
            tensor = tensor.reshape(count, 2, size // 2, -1).swapaxes(1, 2).reshape(tensor.shape)
        out.add_tensor(
            names.get_name(key, try_suffixes=(".weight", ".bias")), tensor + (name == "gemma3" and tensor.ndim == 1)
        )
    finish_gguf(out)
    return path


def write_vocabulary(path, folder, pre):
    out = gguf.GGUFWriter(path, "llama")
    add_tokenizer(out, folder, pre, 2)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.close()
    return path


def _add_scaling(out, config, size):
    scaling = config.get("rope_scaling", {})
    kind, trained = (
        scaling.get("type") or scaling.get("rope_type"),
        (config | scaling).get("original_max_position_embeddings"),
    )
    if kind in ("linear", "yarn"):
        out.add_rope_scaling_type(gguf.RopeScalingType(kind))
        out.add_rope_scaling_factor(scaling["factor"])
    if kind in ("yarn", "longrope"):
        out.add_rope_scaling_orig_ctx_len(trained)
    if kind == "longrope":
        out.add_rope_scaling_attn_factors(
            math.sqrt(1 + math.log(config["max_position_embeddings"] / trained) / math.log(trained))
        )
        for length in ("long", "short"):
            out.add_tensor(f"rope_factors_{length}.weight", np.array(scaling[f"{length}_factor"], np.float32))
    if kind == "llama3":
        turns = trained / (2 * math.pi * config["rope_theta"] ** (np.arange(0, size, 2) / size))
        smooth = np.clip((turns - 1) / 3, 0, 1)
        out.add_tensor("rope_freqs.weight", (1 / ((1 - smooth) / scaling["factor"] + smooth)).astype(np.float32))


def _encoder_tensors(rng, linears, norms):
    tensors = {f"{name}.weight": matrix(rng, *shape) for name, shape in linears.items()}
    tensors |= {f"{name}.bias": rng.uniform(-0.5, 0.5, shape[0]) for name, shape in linears.items()}
    for name, width in norms.items():
        tensors |= {f"{name}.weight": rng.uniform(0.5, 1.5, width), f"{name}.bias": rng.uniform(-0.5, 0.5, width)}
    return tensors


def write_bert(folder, pooling="mean_tokens", normalised=True):
    folder, rng, width = write_folder(folder, adds_bos=True), np.random.default_rng(3), 48
    linears, norms = {}, {"embeddings.LayerNorm": width}
    for layer in ("encoder.layer.0", "encoder.layer.1"):
        square = ("self.query", "self.key", "self.value", "output.dense")
        linears |= {f"{layer}.attention.{name}": (width, width) for name in square}
        linears |= {f"{layer}.intermediate.dense": (64, width), f"{layer}.output.dense": (width, 64)}
        norms |= {f"{layer}.attention.output.LayerNorm": width, f"{layer}.output.LayerNorm": width}
    tables = {"word": 260, "position": 200, "token_type": 2}
    tensors = {f"embeddings.{name}_embeddings.weight": matrix(rng, rows, width) for name, rows in tables.items()}
    config = {"model_type": "bert", "hidden_size": width, "intermediate_size": 64, "num_attention_heads": 3}
    config |= {"num_hidden_layers": 2, "vocab_size": 260, "max_position_embeddings": 200}
    kinds = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(kinds.items())
    ]
    modes = {f"pooling_mode_{mode}": mode == pooling for mode in ("mean_tokens", "cls_token", "max_tokens")}
    files = {"1_Pooling/config": modes | {"word_embedding_dimension": width}}
    files["tokenizer_config"] = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<|im_end|>"}
    save(
        folder,
        tensors | _encoder_tensors(rng, linears, norms),
        config=config,
        modules=modules[: 2 + normalised],
        **files,
    )
    return folder


PARTS = CHATML.replace(
    "{{ m.content }}", "{% for p in m.content %}{{ '<s>' if p.type == 'image' else p.text }}{% endfor %}"
)


def write_llava(folder, tower="clip"):
    """Its picture token is <s>."""
    folder, rng, width = write_folder(folder, template=PARTS), np.random.default_rng(4), 32
    root, clip = "vision_tower.vision_model", tower == "clip"
    linears = {"multi_modal_projector.linear_1": (64, width), "multi_modal_projector.linear_2": (64, 64)}
    norms = {f"{root}.{name}": width for name in ("post_layernorm", *["pre_layrnorm"] * clip)}
    for layer in (f"{root}.encoder.layers.{index}" for index in range(3)):
        linears |= {f"{layer}.self_attn.{name}_proj": (width, width) for name in ("q", "k", "v", "out")}
        linears |= {f"{layer}.mlp.fc1": (64, width), f"{layer}.mlp.fc2": (width, 64)}
        norms |= {f"{layer}.layer_norm{number}": width for number in (1, 2)}
    tensors = {f"language_model.{key}": value for key, value in load_file(folder / "model.safetensors").items()}
    tensors[f"{root}.embeddings.patch_embedding.weight"] = matrix(rng, width, 147).reshape(width, 3, 7, 7)
    tensors[f"{root}.embeddings.position_embedding.weight"] = matrix(rng, 36 + clip, width)
    tensors[f"{root}.embeddings.{'class_embedding' if clip else 'patch_embedding.bias'}"] = rng.uniform(-1, 1, width)
    vision = {"model_type": f"{tower}_vision_model", "hidden_size": width, "intermediate_size": 64, "patch_size": 7}
    vision |= {"num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 42, "vision_use_head": False}
    config = {"model_type": "llava", "image_token_index": 258, "vision_config": vision, "eos_token_id": 257}
    config["text_config"] = json.loads((folder / "config.json").read_text())
    processor = {"image_mean": [0.48, 0.46, 0.41], "image_std": [0.27, 0.26, 0.28], "resample": 3}
    if clip:
        processor |= {"size": {"shortest_edge": 42}, "crop_size": {"height": 42, "width": 42}, "do_center_crop": True}
    else:
        processor |= {"size": {"height": 42, "width": 42}}
        config |= {"vision_feature_layer": -1, "vision_feature_select_strategy": "full"}
    save(folder, tensors | _encoder_tensors(rng, linears, norms), config=config, preprocessor_config=processor)
    return folder
