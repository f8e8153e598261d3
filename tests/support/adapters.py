"""Seeded LoRA adapters, written with the formats' own libraries."""

import json
import re

import gguf
import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

LINEARS = r"layers\.\d+\.(self_attn|mlp|linear_attn)\.\w*proj\w*$"


def write_adapter(folder, base, *, seed=0, rank=8, modules=LINEARS, size=0.1, **config):
    """A PEFT folder for the modules of `base` that match."""
    folder.mkdir(parents=True, exist_ok=True)
    rng, tensors, targets = np.random.default_rng(seed), {}, []
    with safe_open(base / "model.safetensors", "numpy") as file:
        shapes = {name.removesuffix(".weight"): file.get_slice(name).get_shape() for name in sorted(file.keys())}
    for name, shape in shapes.items():
        if re.search(modules, name):
            own = config.get("rank_pattern", {}).get(name.rpartition(".")[2], rank)
            tensors[f"base_model.model.{name}.lora_A.weight"] = rng.normal(0, shape[1] ** -0.5, (own, shape[1]))
            tensors[f"base_model.model.{name}.lora_B.weight"] = rng.normal(0, size * own**-0.5, (shape[0], own))
            targets.append(name)
    save_file({name: each.astype(np.float32) for name, each in tensors.items()}, folder / "adapter_model.safetensors")
    plain = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(plain | config))
    return folder


def write_gguf_adapter(path, folder, heads):
    """Of a llama's PEFT folder. `heads` counts those of q_proj and k_proj, whose rows GGUF interleaves."""
    out, names = gguf.GGUFWriter(path, "llama"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 99)
    out.add_type("adapter")
    out.add_string("adapter.type", "lora")
    out.add_float32("adapter.lora.alpha", json.loads((folder / "adapter_config.json").read_text())["lora_alpha"])
    for name, tensor in load_file(folder / "adapter_model.safetensors").items():
        module, half = name.removeprefix("base_model.model.").removesuffix(".weight").split(".lora_")
        count = heads.get(module.rpartition(".")[2]) if half == "B" else None
        rows = tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape) if count else tensor
        out.add_tensor(f"{names.get_name(module)}.weight.lora_{half.lower()}", rows)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path


SMOL_TOKENS = [504, 3575, 282, 4649, 314, 7042, 28, 284, 357, 314, 1343, 327, 624, 1463, 284, 1421, 30]
SMOL_ADAPTERS = {
    "plain": {"seed": 1, "rank": 16},
    "variants": {
        "seed": 2,
        "size": 0.03,
        "use_rslora": True,
        "rank_pattern": {"v_proj": 20},
        "alpha_pattern": {"q_proj": 40},
    },
}
