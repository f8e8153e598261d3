"""Turn the tensors that transformers and the converter write today into those of published or older files."""

import re


def _fuse(tensors, fused, parts, axis=0):
    """Joins the GGUF tensors of each block that has them all."""
    for block in {name.removesuffix(parts[0]) for name in tensors if name.endswith("." + parts[0])}:
        if all(block + part in tensors for part in parts):
            shapes = [tensors.pop(block + part)[1] for part in parts]
            shapes[0][axis] = sum(shape[axis] for shape in shapes)
            tensors[block + fused] = ["F32", shapes[0]]


def fuse_qkv(_, tensors):
    for kind in ("weight", "bias"):
        _fuse(tensors, f"attn_qkv.{kind}", [f"attn_{part}.{kind}" for part in "qkv"])


def _drop(metadata, *endings):
    for key in [key for key in metadata if key.endswith(endings)]:
        del metadata[key]


def with_unread_kv(first_shared):
    """The published files have keys and values in layers that read another's cache."""

    def edit(tensors):
        for name in [name for name in tensors if name.endswith("q_norm.weight") and "language_model" in name]:
            attention, size = name.removesuffix("q_norm.weight"), tensors[name][1][0]
            if int(name.split(".")[3]) >= first_shared:
                format, (rows, width) = tensors["model.language_model.layers.0.self_attn.k_proj.weight"]
                heads = rows // tensors["model.language_model.layers.0.self_attn.k_norm.weight"][1][0]
                tensors |= {f"{attention}{part}_proj.weight": [format, [heads * size, width]] for part in "kv"}
                tensors[f"{attention}k_norm.weight"] = [format, [size]]

    return edit


def gemma_split_experts(metadata, tensors):
    for name in [name for name in tensors if "gate_up_exps" in name]:
        _, (count, rows, width) = tensors.pop(name)
        tensors |= {name.replace("gate_up", role): ["F32", [count, rows // 2, width]] for role in ("gate", "up")}
    fuse_qkv(metadata, tensors)


def as_mxfp4(tensors):
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        count, inputs, outputs = tensors.pop(name)[1]
        tensors[f"{name}_blocks"] = ["U8", [count, outputs, inputs // 32, 16]]
        tensors[f"{name}_scales"] = ["U8", [count, outputs, inputs // 32]]


def one_kv_b(metadata, tensors):
    """As converters wrote it before they split this tensor."""
    for key, value in {"key_length": 48, "value_length": 48, "head_count_kv": 4}.items():
        metadata[f"deepseek2.attention.{key}"][0] = value
    _drop(metadata, "_mla")
    for name in [name for name in tensors if name.endswith("attn_k_b.weight")]:
        (heads, rank, plain), (_, value, _) = tensors.pop(name)[1], tensors.pop(name.replace("k_b", "v_b"))[1]
        tensors[name.replace("k_b", "kv_b")] = ["F32", [heads * (plain + value), rank]]


def softmax_routers(metadata, tensors):
    """As in DeepSeek-V2-Lite."""
    _drop(metadata, "gating_func", "group_count", "group_used_count", "weights_norm")
    _drop(tensors, "exp_probs_b.bias")


def fused_experts(_, tensors):
    _fuse(tensors, "ffn_gate_up_exps.weight", ["ffn_gate_exps.weight", "ffn_up_exps.weight"], 1)


def with_mtp_layer(last):
    def edit(tensors):
        own, extra = f"model.layers.{last}.", f"model.layers.{last + 1}."
        tensors |= {name.replace(own, extra): entry for name, entry in tensors.items() if name.startswith(own)}
        format, (_, width) = table = tensors["model.embed_tokens.weight"]
        tensors |= {f"{extra}{name}.weight": table for name in ("embed_tokens", "shared_head.head")}
        tensors |= {f"{extra}{name}.weight": [format, [width]] for name in ("enorm", "hnorm", "shared_head.norm")}
        tensors[f"{extra}eh_proj.weight"] = [format, [width, 2 * width]]

    return edit


def as_fp8(block):
    def edit(tensors):
        for name in [
            name for name in tensors if re.search(r"(?<!transformer)\.layers\..*_proj(_with_mqa)?\.weight", name)
        ]:
            shape = tensors[name][1]
            tensors[name] = ["F8_E4M3", shape]
            tensors[f"{name}_scale_inv"] = ["F32", [-(-side // block) for side in shape] if block else []]
            if not block:
                tensors[name.replace(".weight", ".activation_scale")] = ["BF16", []]

    return edit


def with_growing_queries(beta, period):
    def edit(metadata, tensors):
        prefix = next(iter(metadata)).split(".")[0]
        metadata[f"{prefix}.attention.temperature_scale"] = [beta, "FLOAT32"]
        metadata[f"{prefix}.attention.temperature_length"] = [period, "UINT32"]

    return edit


def with_transposed_experts(tensors):
    """As Qwen3-VL's mixtures are published."""
    for name, (_, shape) in tensors.items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            shape[1:] = shape[:0:-1]
