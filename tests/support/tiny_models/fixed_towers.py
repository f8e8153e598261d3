"""Tiny models with a fixed-size vision tower, as folders and as GGUF with an mmproj file. No Shoal code is used.

tests/expected/make_fixed_towers.py checks `write_mmproj` against llama.cpp's converters.
"""

import json

import gguf
import numpy as np
from safetensors.numpy import load_file

from tests.support.models import finish_gguf, write_folder
from tests.support.pictures import draw
from tests.support.tiny_models.families import PARTS, matrix, save, write_family, write_family_gguf, write_llava

PICTURES = ["page", "squares", "circle"]
_GRID = [f"<row_{y}_col_{x}>" for y in range(1, 7) for x in range(1, 7)]
TOKENS = {  # from id 260
    "gemma3": ["<pad>", "<start_of_image>", "<end_of_image>", "<image_soft_token>"],
    "idefics3": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_GRID],
}
_WIDTH, _INNER = 48, 80  # as in Gemma 3's, a head's size is no power of two, and the MLP's is no whole block
_VISION = {"hidden_size": _WIDTH, "intermediate_size": _INNER, "num_hidden_layers": 2, "num_attention_heads": 2}
_VISION |= {"patch_size": 7, "layer_norm_eps": 1e-6}
_NORMALISED = {"image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.3, 0.4]}


def drawn():
    return [draw(name) for name in PICTURES]


def write_tower_model(folder, kind):
    """`folder` / "text" is its text model alone."""
    if kind == "llava":
        write_folder(folder / "text", template=PARTS)
        return write_llava(folder)
    tokens, rng = TOKENS[kind], np.random.default_rng(5)
    marker = "<start_of_image>" if kind == "gemma3" else "<image>"
    options = {"template": PARTS.replace("<s>", marker), "vocab_size": 260 + len(tokens)}
    text = (
        write_family(folder / "text", "gemma 3", **options)
        if kind == "gemma3"
        else write_folder(folder / "text", **options)
    )
    add_tokens(text, tokens)
    own = load_file(text / "model.safetensors")
    config = {"model_type": kind, "text_config": json.loads((text / "config.json").read_text()), "eos_token_id": 257}
    if kind == "gemma3":  # a picture has 36 tokens, which is more than the window
        tensors = {f"language_model.{key}": value for key, value in own.items()}
        tensors |= _siglip(rng, "vision_tower.vision_model", 12)
        tensors["multi_modal_projector.mm_input_projection_weight"] = matrix(rng, _WIDTH, 64) * 4
        tensors["multi_modal_projector.mm_soft_emb_norm.weight"] = rng.uniform(-0.5, 0.5, _WIDTH)
        config |= {"architectures": ["Gemma3ForConditionalGeneration"], "mm_tokens_per_image": 36}
        config |= {"boi_token_index": 261, "eoi_token_index": 262, "image_token_index": 263}
        config["vision_config"] = _VISION | {"image_size": 84, "vision_use_head": False}
        processor = {"size": {"height": 84, "width": 84}, "resample": 2, "image_seq_length": 36}
    else:
        tensors = {key.replace("model.", "model.text_model."): value for key, value in own.items()}
        tensors |= _siglip(rng, "model.vision_model", 4)
        tensors["model.connector.modality_projection.proj.weight"] = matrix(rng, 64, 4 * _WIDTH)
        config |= {"architectures": ["Idefics3ForConditionalGeneration"], "image_token_id": 260, "pad_token_id": 0}
        config |= {"vision_config": _VISION | {"model_type": "idefics3", "image_size": 28}, "scale_factor": 2}
        processor = {"size": {"longest_edge": 84}, "max_image_size": {"longest_edge": 28}}
    save(folder, tensors, config=config, preprocessor_config=processor | _NORMALISED)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_bytes((text / name).read_bytes())
    return folder


def add_tokens(folder, names):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    for index, name in enumerate(names, 260):
        tokenizer["model"]["vocab"][name] = index
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": index, "content": name})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def _siglip(rng, root, side):
    tensors = {
        "embeddings.patch_embedding.weight": matrix(rng, _WIDTH, 147).reshape(_WIDTH, 3, 7, 7),
        "embeddings.patch_embedding.bias": rng.uniform(-1, 1, _WIDTH),
        "embeddings.position_embedding.weight": rng.uniform(-1, 1, (side**2, _WIDTH)),
    }
    shapes = {"post_layernorm": (_WIDTH,)}
    for layer in ("encoder.layers.0", "encoder.layers.1"):
        shapes |= {f"{layer}.self_attn.{name}_proj": (_WIDTH, _WIDTH) for name in ("q", "k", "v", "out")}
        shapes |= {f"{layer}.mlp.fc1": (_INNER, _WIDTH), f"{layer}.mlp.fc2": (_WIDTH, _INNER)}
        shapes |= {f"{layer}.layer_norm{number}": (_WIDTH,) for number in (1, 2)}
    for name, shape in shapes.items():
        tensors[f"{name}.weight"] = matrix(rng, *shape) if len(shape) == 2 else rng.uniform(0.5, 1.5, shape)
        tensors[f"{name}.bias"] = rng.uniform(-0.5, 0.5, shape[0])
    return {f"{root}.{name}": value for name, value in tensors.items()}


def write_tower_gguf(target, folder, name="m", **options):
    """The model's file, with its mmproj file beside it."""
    target.mkdir(parents=True, exist_ok=True)
    write_mmproj(target / f"mmproj-{name}-F32.gguf", folder, **options)
    return write_family_gguf(target / f"{name}-F32.gguf", folder / "text")


def write_mmproj(path, folder, *, swapped=False, **overrides):
    """`swapped` names each MLP's halves the wrong way round, as older converters did. `overrides` are metadata."""
    config, processor = (
        json.loads((folder / f"{name}.json").read_text()) for name in ("config", "preprocessor_config")
    )
    kind, vision = config["model_type"], config["vision_config"]
    layers = vision["num_hidden_layers"] - (kind == "llava")
    keys = {
        "image_size": vision["image_size"],
        "patch_size": vision["patch_size"],
        "embedding_length": vision["hidden_size"],
        "feed_forward_length": vision["intermediate_size"],
        "block_count": layers,
        "attention.head_count": vision["num_attention_heads"],
        "attention.layer_norm_epsilon": vision.get("layer_norm_eps", 1e-5),
        "image_mean": processor["image_mean"],
        "image_std": processor["image_std"],
    }
    keys |= {} if kind == "llava" else {"projector.scale_factor": 2, "projection_dim": 64}
    keys |= {"preproc_image_size": 84} if kind == "idefics3" else {}
    metadata = {f"clip.vision.{key}": value for key, value in keys.items()}
    metadata |= {"clip.has_vision_encoder": True, "clip.use_gelu": kind != "llava"}
    metadata["clip.projector_type"] = "mlp" if kind == "llava" else kind
    out, names = gguf.GGUFWriter(path, "clip"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, layers)
    for key, value in (metadata | overrides).items():
        if value is not None:
            out.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, tensor in load_file(folder / "model.safetensors").items():
        name = names.get_name(key.replace("_weight", ".weight"), try_suffixes=(".weight", ".bias"))
        if kind == "llava":
            name = (
                key.replace("multi_modal_projector.linear_1", "mm.0").replace("multi_modal_projector.linear_2", "mm.2")
                if "linear_" in key
                else name
            )
            name = "v.pre_ln." + key.rpartition(".")[2] if "pre_layrnorm" in key else name
            name = None if "post_layernorm" in key else name
        if name and not key.startswith(("language_model.", "model.text_model.", "lm_head.")):
            other = name.replace("ffn_up", "ffn_down") if "ffn_up" in name else name.replace("ffn_down", "ffn_up")
            out.add_tensor(other if swapped or kind == "llava" else name, tensor + ("soft_emb_norm" in key))
    finish_gguf(out)
    return path


def rename_token(folder, old, new):
    file = folder / "text/tokenizer.json"
    file.write_text(file.read_text().replace(old, new))
