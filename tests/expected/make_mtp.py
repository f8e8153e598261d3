"""Records what transformers' `MtpModel` gives for the tiny checkpoints that have an MTP head.

python -m tests.expected.make_mtp, in an environment with transformers, torch and ml_dtypes.
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load, save_file
from transformers.modeling_layers import MtpModel

from tests.support.tiny_models.recorded import TOKENS, manifest, write_safetensors

CASES = "qwen3_5", "qwen3_next", "glm4_moe_lite", "nemotron_h_latent", "glm4_moe", "qwen4_exp"
LENGTH = 24
OPTIONS = {"dtype": torch.float32, "attn_implementation": "eager", "use_kernels": False}


def library_head(model, hidden, tokens):
    """transformers must be told the head's shape, which these families' configs don't give it."""
    config, decoder = model.config.get_text_config(), model.get_decoder()
    kind = "indexed_attention" if hasattr(config, "hc_count") else "full_attention"
    config.num_mtp_layers, config.mtp_layer_types, config.mtp_mlp_layer_types = 1, [kind], ["sparse"]
    model._keys_to_ignore_on_load_unexpected = [r"^mtp\.", rf"model\.layers\.{config.num_hidden_layers}\."]
    decoder.layers = decoder.layers[:3]  # it takes the class of its norms from the last layer, which must attend
    head = MtpModel.from_pretrained(model).eval()
    return head.forward_layer(0, hidden, torch.arange(1, LENGTH + 1)[None], None, input_ids=tokens)


def nemotron_head(model, hidden, tokens):
    """`MtpModel` has no head of two blocks, so this joins copies of the model's own as llama.cpp does."""
    stored = load(Path(model.name_or_path, "model.safetensors").read_bytes())

    def norm(name, x):
        return torch.rms_norm(x, x.shape[-1:], stored[f"mtp.layers.{name}.weight"], model.config.layer_norm_epsilon)

    x = torch.cat([norm("0.enorm", model.get_input_embeddings()(tokens)), norm("0.hnorm", hidden)], -1)
    x = x @ stored["mtp.layers.0.eh_proj.weight"].T
    moved = {f"backbone.layers.{int(n[11]) + 3}{n[12:]}": each for n, each in stored.items() if n.startswith("mtp.")}
    other = write_safetensors(Path(model.name_or_path, "moved"), "nemotron_h_latent")
    save_file({name: moved.get(name, each).clone() for name, each in stored.items()}, other / "model.safetensors")
    for block in type(model).from_pretrained(other, **OPTIONS).get_decoder().layers[3:]:
        x = block(x, attention_mask=torch.full((1, 1, LENGTH, LENGTH), -torch.inf).triu(1))
    return norm("1.final_layernorm", x)


def logprobs(case, folder):
    """At each position, of the token two places on."""
    kind = getattr(transformers, manifest(case)["config"]["architectures"][0])
    model, tokens = (
        kind.from_pretrained(write_safetensors(folder, case), **OPTIONS),
        torch.tensor([TOKENS[: LENGTH + 2]]),
    )
    decoder, streams = model.get_decoder(), []
    if hasattr(decoder, "hyper_connection_mixer"):  # the head reads the residual streams before they are mixed
        decoder.hyper_connection_mixer.register_forward_pre_hook(lambda _, inputs: streams.extend(inputs))
    hidden = decoder(tokens[:, :-2], use_cache=False).last_hidden_state
    hidden = streams[0] if streams else hidden
    rows = (nemotron_head if case.startswith("nemotron") else library_head)(model, hidden, tokens[:, 1:-1])
    table = model.lm_head(rows)[0].log_softmax(-1)
    return [round(each, 4) for each in table[range(LENGTH), tokens[0, 2:]].tolist()]


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as root:
        recorded = {case: logprobs(case, Path(root, case)) for case in CASES}
    Path(__file__).with_name("mtp.json").write_text(json.dumps(recorded) + "\n")
