"""Tiny models whose vision towers read pictures of any shape, as folders and as mmproj files. No Shoal code is used.

tests/expected/make_grid_towers.py writes their manifests, and checks `write_mmproj` against llama.cpp's converter.
"""

import json
import re

import gguf
import numpy as np
from PIL import Image
from safetensors.numpy import load_file

from tests.support.models import finish_gguf, write_tokenizer
from tests.support.tiny_models import recorded
from tests.support.tiny_models.families import PARTS
from tests.support.tiny_models.fixed_towers import add_tokens

# Each has the text model of the recorded case of its name.
CASES = [
    "qwen3_5",
    "qwen3_5_moe",
    "qwen4_exp",
    "qwen3_vl",
    "qwen2_5_vl",
    "muse_glimmer",
    "ministral3",
    "gemma4_e2b",
    "gemma4_moe",
]
SHAPES = [(150, 61), (37, 90), (9, 11), (400, 12)]  # for most towers: scaled down, about kept, scaled up, and a strip
# By the family: what its template writes for a picture, and its tokens from id 260.
_QWEN = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
_TOKENS = {
    "qwen": ("<|vision_start|><|image_pad|><|vision_end|>", _QWEN),
    "muse": ("<|patch|>", ["<|patch|>", "<|image_start|>", "<|image_end|>", "<|video|>"]),
    "mini": ("[IMG]", ["[IMG]", "[IMG_BREAK]", "[IMG_END]", "<pad>"]),
    "gemm": ("<|image|>", ["<|image|>", "<|image>", "<image|>", "<|video|>"]),
}
_LAYER_NAMES = {
    r"attn\.qkv": "attn_qkv",
    r"attn\.proj|\w+\.o_proj": "attn_out",
    r"\w+\.([qkv])_proj": r"attn_\1",
    r"self_attn\.([qk])_norm": r"attn_\1_norm",
    r"\w+\.(up|gate|down)_proj": r"ffn_\1",
    r"mlp\.(linear_)?fc1": "ffn_up",
    r"mlp\.(linear_)?fc2": "ffn_down",
    r"norm1|attention_norm|input_layernorm": "ln1",
    r"norm2|ffn_norm|pre_feedforward_layernorm": "ln2",
    r"post_attention_layernorm": "attn_post_norm",
    r"post_feedforward_layernorm": "ffn_post_norm",
}
_NAMES = {
    r"patch_embed\.proj|patch_conv|input_proj|patch_embedding": "v.patch_embd",
    r"pos_embed|position_embedding_table": "v.position_embd",
    r"ln_pre": "v.pre_ln",
    r"merger\.(norm|ln_q)|ln_post": "v.post_ln",
    r"merger\.(linear_fc1|mlp\.0)|adapter\.fc1": "mm.0",
    r"linear_1|adapter\.fc2": "mm.1",
    r"merger\.(linear_fc2|mlp\.2)|linear_2|vision_projection": "mm.2",
    r"projector\.norm": "mm.input_norm",
    r"merging_layer": "mm.patch_merger",
    r"embedding_projection": "mm.input_projection",
}


def manifest(case):
    return recorded.manifest(f"grid_towers/{case}")


def noise(size, seed=0):
    """Coarse, so that scaling it down leaves each patch different."""
    colours = np.random.RandomState(seed).randint(0, 256, (-(-size[1] // 5), -(-size[0] // 5), 3), np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.NEAREST)


def write_model(folder, case, record=None):
    record = record or manifest(case)
    recorded.write_safetensors(folder, record)
    marker, tokens = _TOKENS[case[:4]]
    add_tokens(write_tokenizer(folder, PARTS.replace("<s>", marker)), tokens)
    (folder / "preprocessor_config.json").write_text(json.dumps(record["processor"]))
    return folder


def write_ggufs(target, folder, case):
    """The text model has weights of its own. The tower beside it has those of `folder`."""
    target.mkdir(exist_ok=True)
    write_mmproj(target / "mmproj-F32.gguf", folder, manifest(case))
    layout = json.loads(re.sub(r"\[260,", "[264,", json.dumps(recorded.manifest(case)["gguf"])))
    record, pad = recorded.manifest(case) | {"gguf": layout}, {"tokenizer.ggml.padding_token_id": 256}
    return recorded.write_gguf(target / "m-F32.gguf", record, tokenizer=folder, **pad)


def write_mmproj(path, folder, record):
    out = gguf.GGUFWriter(path, "clip")
    for key, (value, *types) in record["mmproj"].items():
        out.add_key_value(key, value, *(gguf.GGUFValueType[name] for name in types))
    for name, values in load_file(folder / "model.safetensors").items():
        if re.search("visual|vision|projector", name):
            for converted in _converted(_gguf_name(name, record["config"]), values, record["config"]):
                out.add_tensor(converted[0], np.ascontiguousarray(converted[1]))
    finish_gguf(out)
    return path


def _gguf_name(name, config):
    if side := re.search(r"merger_list\.(\d+)\.(?:linear_)?(.*)", name):
        return f"v.deepstack.{config['vision_config']['deepstack_visual_indexes'][int(side[1])]}.{side[2]}"
    if layer := re.search(r"(?<!mlp)\.(\d+)\.(.*?)(?:\.linear)?\.(\w+)$", name):
        old, new = next(pair for pair in _LAYER_NAMES.items() if re.fullmatch(pair[0], layer[2]))
        return f"v.blk.{layer[1]}.{re.sub(old, new, layer[2])}.{layer[3]}"
    module = next((new for old, new in _NAMES.items() if re.search(old, name)), None)
    return f"{module}.{'bias' if name.endswith('bias') else 'weight'}" if module else f"v.{name.split('.')[-1]}"


def _converted(name, values, config):
    vision = config["vision_config"]
    if name == "v.patch_embd.weight" and values.ndim == 5:
        return [(name, values[:, :, 0]), (f"{name}.1", values[:, :, 1])]
    if config["model_type"] == "qwen2_5_vl" and "qkv" in name:
        return [(name.replace("qkv", each), part) for each, part in zip("qkv", np.split(values, 3), strict=True)]
    if name == "v.patch_embd.weight" and config["model_type"] == "muse_glimmer":
        values = values.reshape(len(values), 2, 3, vision["patch_size"], -1).sum(axis=1)
    if name == "v.patch_embd.weight" and values.ndim == 2:
        values = values.reshape(len(values), vision["patch_size"], -1, 3).transpose(0, 3, 1, 2)
    if config["model_type"] in ("mistral3", "muse_glimmer") and re.search(r"attn_[qk]", name):
        halves = values.reshape(vision["num_attention_heads"], 2, -1, *values.shape[1:])
        values = halves.swapaxes(1, 2).reshape(values.shape)
    return [(name, values)]
