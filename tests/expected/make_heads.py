"""Records what each kind of draft head gives in its authors' code, and what llama.cpp's converter makes of it.

python -m tests.expected.make_heads, in an environment with transformers, torch, ml_dtypes and speculators. PYTHONPATH
needs llama.cpp's source, its gguf-py folder, and github.com/SafeAILab/EAGLE.
"""

import json
import logging
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import convert_hf_to_gguf as converter
import gguf
import numpy as np
import torch
import transformers
from eagle.model import cnets
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig

from tests.support.models import write_tokenizer
from tests.support.tiny_models.heads import CHAINS, DRAFTS, RECORD, SUBSET, head_tensors, write_head, write_target
from tests.support.tiny_models.recorded import TOKENS, manifest

TAPS = "eagle_aux_hidden_state_layer_ids"
LAYER = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 260,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5000.0,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FLAT = LAYER | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": len(SUBSET), "tie_word_embeddings": False}
NESTED = {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3", "draft_vocab_size": len(SUBSET)}


def assistant_config(target, **settings):
    text = manifest(target)["config"]["text_config"]
    own = {"hidden_size": 32, "num_hidden_layers": 2, "num_kv_shared_layers": 2, "num_attention_heads": 2}
    own |= {"layer_types": ["sliding_attention", "full_attention"], "use_double_wide_mlp": False}
    own |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "final_logit_softcapping": None}
    own |= {"per_layer_config": {"1": text["per_layer_config"]["2"]}} if "per_layer_config" in text else {}
    kind = {"architectures": ["Gemma4AssistantForCausalLM"], "model_type": "gemma4_assistant"}
    return kind | {"backbone_hidden_size": 64, "text_config": text | own} | settings


class SafeAiLab:
    """The authors' own layout, which SpecForge writes too."""

    def __init__(self, config, taps):
        self.taps, self.is_narrower = taps, "target_hidden_size" in config
        defaults = {"pad_token_id": None, "rope_scaling": None, "pretraining_tp": 1, "hidden_act": "silu"}
        self.module = cnets.Model(SimpleNamespace(**config, **defaults))
        self.unsaved = () if self.is_narrower else ("embed_tokens.",)

    def logits(self, target, prompt, token):
        head = self.module
        if not self.is_narrower:
            head.embed_tokens = target.get_input_embeddings()
        state, tokens, past = tapped(target, prompt, self.taps), torch.tensor([[*prompt[1:], token]]), None
        for _ in range(DRAFTS):
            rows, past = head(state, input_ids=tokens, past_key_values=past, use_cache=True)
            state, tokens = rows[:, -1:], tokens[:, -1:]
            yield at_their_tokens(head, head.lm_head(head.norm(state))[0, 0])


class Speculators:
    """Red Hat's. Its forward is for training, where pass i gives each position its ith draft."""

    unsaved = ("verifier_",)

    def __init__(self, config, taps):
        settings = Eagle3SpeculatorConfig(**json.loads(json.dumps(config)))
        settings.transformer_layer_config._attn_implementation = "sdpa"  # its eager mask is wrong after one pass
        self.module, self.taps = Eagle3DraftModel(settings), taps

    def logits(self, target, prompt, token):
        tokens, passes = torch.tensor([[*prompt[1:], *[token] * DRAFTS]]), []
        states = torch.nn.functional.pad(tapped(target, prompt, self.taps), (0, 0, 0, DRAFTS - 1))
        with self.module.lm_head.register_forward_hook(lambda _, __, logits: passes.append(logits)):
            self.module(states, tokens, torch.zeros_like(tokens), ttt_steps=DRAFTS)
        return [at_their_tokens(self.module, each[0, len(prompt) - 1]) for each in passes]


class Assistant:
    """As transformers' `SinglePositionMultiTokenCandidateGenerator` calls it.

    The window's KV is what transformers' cache keeps between steps, which is also what llama.cpp attends to.
    """

    unsaved = ("lm_head.",)

    def __init__(self, config, taps):
        settings = transformers.Gemma4AssistantConfig(**json.loads(json.dumps(config)), attn_implementation="eager")
        self.module = transformers.Gemma4AssistantForCausalLM(settings)

    def logits(self, target, prompt, token):
        output = target(torch.tensor([prompt]), output_hidden_states=True, return_shared_kv_states=True)
        state, shared = output.hidden_states[-1][:, -1:], dict(output.shared_kv_states)
        kept = target.config.get_text_config().sliding_window - 1
        shared["sliding_attention"] = tuple(each[:, :, -kept:] for each in shared["sliding_attention"])
        embedded, position = target.get_input_embeddings()(torch.tensor([[token]])), torch.tensor([[len(prompt)]])
        for _ in range(DRAFTS):
            joined = torch.cat([embedded, state], -1)
            output = self.module(inputs_embeds=joined, position_ids=position, shared_kv_states=shared)
            state = output.last_hidden_state
            yield output.logits[0, 0]


# Each has its reference, its target, its config, the layers whose inputs it reads, and whether GGUF can hold it.
CASES = {
    "eagle3": (SafeAiLab, "llama", FLAT, (2, 4, 5), True),
    "specforge": (
        SafeAiLab,
        "gpt_oss_truncated",
        FLAT
        | {"architectures": ["LlamaForCausalLMEagle3"], "hidden_size": 96, "target_hidden_size": 64}
        | {"eagle_config": {TAPS: [0, 1, 2], "use_aux_hidden_state": True}},
        (1, 2, 3),  # SGLang adds 1 to these ids
        False,
    ),
    "speculators": (
        Speculators,
        "gemma4_e2b",
        NESTED
        | {"norm_before_residual": True, "norm_before_fc": True, TAPS: [0, 2, 4]}
        | {"transformer_layer_config": LAYER | {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}}},
        (0, 2, 4),
        True,
    ),
    "speculators_qwen3": (
        Speculators,
        "qwen3_5_text",
        NESTED
        | {"fc_norm": True, "norm_output": True, TAPS: [1, 3]}
        | {"transformer_layer_config": LAYER | {"model_type": "qwen3", "head_dim": 32, "num_hidden_layers": 2}},
        (1, 3),
        False,
    ),
    "assistant": (Assistant, "gemma4_dense", assistant_config("gemma4_dense"), (), True),
    # With every centroid chosen, it scores all tokens.
    "assistant_e2b": (
        Assistant,
        "gemma4_e2b",
        assistant_config("gemma4_e2b", use_ordered_embeddings=True, num_centroids=4, centroid_intermediate_top_k=4),
        (),
        True,
    ),
}


def tapped(target, prompt, taps):
    """The inputs of these layers, side by side. One past the last layer is its output, before the final norm."""
    decoder, states = target.get_decoder(), []
    modules = [*decoder.layers, decoder.norm]
    hooks = [modules[tap].register_forward_pre_hook(lambda _, given: states.append(given[0].clone())) for tap in taps]
    target(torch.tensor([prompt]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.cat(states, -1)


def at_their_tokens(head, logits):
    return torch.full((260,), -torch.inf).index_copy(0, head.d2t + torch.arange(len(logits)), logits)


def converted(folder, target, source):
    """The converter's metadata, and for each of its tensors the one that it came from and the order of its rows."""
    settings = converter.ModelBase.load_hparams(folder, False)
    kind = converter.get_model_class(converter.get_model_architecture(settings, converter.ModelType.TEXT))
    path = write_tokenizer(folder).with_suffix(".gguf")  # for Gemma, it counts the tokens
    words = ["", str(folder), "--outfile", str(path), "--outtype", "f32", "--target-model-dir", str(target)]
    with mock.patch.object(kind, "set_vocab", lambda self: None), mock.patch.object(sys, "argv", words):
        converter.main()
    reader, tensors, values = gguf.GGUFReader(path), {}, {}
    for each in reader.tensors:
        alike = (name for name, own in source.items() if np.array_equal(np.sort(own, 0), np.sort(each.data, 0)))
        if not (name := next(alike, None)):
            values[each.name] = [each.data.dtype.name, each.data.tolist()]
        elif np.array_equal(source[name], each.data):
            tensors[each.name] = [name, None]
        else:
            tensors[each.name] = [name, [source[name].tolist().index(row) for row in each.data.tolist()]]
    metadata = {
        key: [field.contents(), *(kind.name for kind in field.types)]
        for key, field in reader.fields.items()
        if not key.startswith(("GGUF.", "general."))
    }
    architecture = reader.fields["general.architecture"].contents()
    return {"architecture": architecture, "metadata": metadata, "tensors": tensors, "values": values}


def record(root, kind, target_name, config, taps, has_gguf):
    reference, folder = kind(config, taps), write_target(root / "target", target_name)
    target_class = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    target = target_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    stored = reference.module.eval().state_dict().items()
    shapes = {name: list(each.shape) for name, each in stored if not name.startswith(reference.unsaved)}
    result = {"target": target_name, "config": config, "tensors": shapes}
    tensors = head_tensors(result)
    reference.module.load_state_dict({name: torch.tensor(each) for name, each in tensors.items()}, strict=False)
    result["logprobs"] = [
        [round(each.log_softmax(-1)[token].item(), 4) for each in reference.logits(target, TOKENS[:length], token)]
        for length, token in CHAINS
    ]
    return result | ({"gguf": converted(write_head(root / "head", result), folder, tensors)} if has_gguf else {})


if __name__ == "__main__":
    logging.basicConfig(level=logging.ERROR)
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as temporary:
        records = {name: record(Path(temporary, name), *case) for name, case in CASES.items()}
    lines = (f'"{name}": {json.dumps(each, separators=(",", ":"))}' for name, each in records.items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
