"""Renames the tensors and metadata of a GGUF file from Ollama's converter to those that llama.cpp's converter writes.

These are the same fixes that Ollama applies when it loads its published files. Each is triggered by a name or an
omission that llama.cpp's files never have, so a blob that was copied out of the store opens too.
"""

import base64
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from shoal._errors import CheckpointError
from shoal.checkpoints.checkpoint import Checkpoint

# Ollama keeps a model's vision tower, audio tower and MTP head in the same file as its language model.
_OTHER_PARTS = ("v.", "mm.", "a.", "mtp.", "model.vision_tower.")
_MODEL, _PRE = "tokenizer.ggml.model", "tokenizer.ggml.pre"


class _EditableGguf:
    """A mutable copy of a checkpoint's metadata and tensors. Key names are given without the architecture's prefix."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.path, self.metadata = checkpoint.path, dict(checkpoint.metadata)
        self.tensors = {name: each for name, each in checkpoint.tensors.items() if not name.startswith(_OTHER_PARTS)}
        self.has_other_parts = len(self.tensors) < len(checkpoint.tensors)

    def key(self, name: str) -> str:
        return f"{self.metadata['general.architecture']}.{name}"

    def get(self, name: str) -> Any:
        return self.metadata.get(self.key(name))

    def set(self, name: str, value: Any) -> None:
        self.metadata[self.key(name)] = value

    def set_default(self, name: str, value: Any) -> None:
        if value is not None:
            self.metadata.setdefault(self.key(name), value)

    def rename(self, pattern: str, replacement: str) -> None:
        self.tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in self.tensors.items()}

    def rename_architecture(self, architecture: str) -> None:
        old = self.key("")
        self.metadata["general.architecture"] = architecture
        self.metadata |= {self.key(k.removeprefix(old)): v for k, v in self.metadata.items() if k.startswith(old)}

    def default_pre_tokenizer(self, name: str) -> None:
        if self.metadata.get(_PRE) in (None, "", "default"):
            self.metadata[_PRE] = name


def from_ollama_layout(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint in llama.cpp's layout. One that has that layout already is unchanged."""
    if not (fix := _ARCHITECTURES.get(str(checkpoint.metadata.get("general.architecture")))):
        return checkpoint
    file = _EditableGguf(checkpoint)
    try:
        fix(file)
    except (TypeError, ValueError, LookupError):
        return checkpoint  # building the model will report what is wrong with it
    has_vision_tower = any(name.startswith("v.") for name in checkpoint.tensors)
    return replace(checkpoint, metadata=file.metadata, tensors=file.tensors, has_ollama_vision_tower=has_vision_tower)


def _llama(file: _EditableGguf) -> None:
    if file.metadata["tokenizer.ggml.tokens"][128009:128010] == ["<|eot_id|>"]:  # Llama 3
        file.default_pre_tokenizer("llama-bpe")


def _bert(file: _EditableGguf) -> None:
    table = file.metadata[key := "tokenizer.ggml.precompiled_charsmap"]
    if isinstance(table[0], str):  # base64, stored as an array of single characters
        file.metadata[key] = list(base64.b64decode("".join(table)))


def _gemma3(file: _EditableGguf) -> None:
    marks = "rope.local.freq_base", "rope.global.freq_base", "mm.tokens_per_image"
    is_ollamas = file.has_other_parts or any(map(file.get, marks)) or not file.get("attention.layer_norm_rms_epsilon")
    if not (is_ollamas or "dense.0.weight" in file.tensors):
        return
    file.set_default("rope.freq_base", file.get("rope.global.freq_base") or 1e6)
    file.set_default("rope.freq_base_swa", file.get("rope.local.freq_base") or 1e4)
    file.set_default("attention.layer_norm_rms_epsilon", 1e-6)
    if "dense.0.weight" in file.tensors:
        for name in ("attention.causal", "attention.sliding_window_pattern"):
            file.metadata.pop(file.key(name), None)
        file.rename_architecture("gemma-embedding")
        for old, new in ((r"dense\.0", "dense_2"), (r"dense\.1", "dense_3"), ("norm", "output_norm")):
            file.rename(rf"^{old}\.", f"{new}.")
        return
    if file.get("context_length") >= 131072:  # 4B and larger
        file.set_default("rope.scaling.type", "linear")
        file.set_default("rope.scaling.factor", 8.0)
    if isinstance(windowed := file.get("attention.sliding_window_pattern"), list):
        period = [*windowed, False].index(False) + 1
        if windowed == [(layer + 1) % period > 0 for layer in range(len(windowed))]:
            file.set("attention.sliding_window_pattern", period)
    # Gemma 3 has no soft cap. Ollama's first converter wrote Gemma 2's.
    if file.get("final_logit_softcapping") == 30:
        del file.metadata[file.key("final_logit_softcapping")]
    for name in ("tokens", "scores", "token_type"):  # drop the picture token, which has no embedding
        if (key := f"tokenizer.ggml.{name}") in file.metadata:
            file.metadata[key] = file.metadata[key][: file.tensors["token_embd.weight"].shape[0]]


def _gemma4(file: _EditableGguf) -> None:
    if file.metadata.get(_MODEL) == "llama" and "tokenizer.ggml.merges" in file.metadata:
        file.metadata[_MODEL] = "gemma4"
    file.rename(r"\.ffn_gate_inp\.per_expert_scale$", ".ffn_down_exps.scale")


def _gpt_oss(file: _EditableGguf) -> None:
    file.rename_architecture("gpt-oss")
    file.metadata[_PRE] = "gpt-4o"
    file.set_default("rope.scaling.type", "yarn")
    file.rename(r"\.attn_out\.", ".attn_output.")
    file.rename(r"\.attn_sinks$", ".attn_sinks.weight")
    file.rename(r"\.ffn_norm\.", ".post_attention_norm.")
    if experts := file.tensors.get("blk.0.ffn_gate_exps.weight"):
        file.set_default("expert_feed_forward_length", experts.shape[1])


def _qwen3_5(file: _EditableGguf) -> None:
    if file.get("ssm.v_head_reordered") is False:
        raise CheckpointError(f"{file.path} has its value heads in an order that Shoal can't run; pull it again")
    file.rename(r"\.ssm_dt$", ".ssm_dt.bias")
    if isinstance(heads := file.get("attention.head_count_kv"), list) and 0 in heads:
        file.set_default("attention.recurrent_layers", [not each for each in heads])
    if len(sections := file.get("rope.dimension_sections") or ()) == 3:
        file.set("rope.dimension_sections", [*sections, 0])


def _mistral3(file: _EditableGguf) -> None:
    file.default_pre_tokenizer("tekken")
    for old, new in (("beta_fast", "beta_fast"), ("beta_slow", "beta_slow"), ("mscale_all_dim", "log_multiplier")):
        file.set_default(f"rope.scaling.yarn_{new}", file.get(f"rope.scaling.{old}"))
    file.set_default("attention.temperature_scale", file.get("rope.scaling_beta"))
    if file.get("rope.scaling.type") in ("", "default"):  # Mistral Small, which has no RoPE scaling
        file.set("rope.scaling.type", "none")


def _glm(file: _EditableGguf) -> None:
    file.rename_architecture("deepseek2")
    file.metadata[_PRE] = "glm4"
    head, rank = file.get("attention.key_length"), file.get("attention.kv_lora_rank")
    sizes = {"key_length": rank + file.get("rope.dimension_count"), "value_length": rank, "head_count_kv": 1}
    for name, size in (sizes | {"key_length_mla": head, "value_length_mla": head}).items():
        file.set(f"attention.{name}", size)


def _lfm2(file: _EditableGguf) -> None:
    if "output_norm.weight" in file.tensors and "token_embd_norm.weight" not in file.tensors:
        file.rename(r"^output_norm\.", "token_embd_norm.")
        file.metadata[_PRE] = "lfm2"
        file.set("feed_forward_length", file.tensors["blk.0.ffn_gate.weight"].shape[0])


def _nemotron(file: _EditableGguf) -> None:
    file.default_pre_tokenizer("pixtral")
    if file.metadata["general.architecture"] == "nemotron_h_omni":
        file.rename_architecture("nemotron_h_moe" if file.get("expert_count") else "nemotron_h")
    sizes = [tensor.shape[0] for name, tensor in file.tensors.items() if name.endswith(".ffn_latent_in.weight")]
    file.set_default("moe_latent_size", sizes[0] if sizes else None)
    file.rename(r"\.ffn_latent_in\.", ".ffn_latent_down.")
    file.rename(r"\.ffn_latent_out\.", ".ffn_latent_up.")


_ARCHITECTURES: dict[str, Callable[[_EditableGguf], None]] = {
    "llama": _llama,
    "bert": _bert,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gptoss": _gpt_oss,
    "mistral3": _mistral3,
    "glm4moelite": _glm,
    "lfm2": _lfm2,
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), _qwen3_5),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe", "nemotron_h_omni"), _nemotron),
}
