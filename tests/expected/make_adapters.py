"""Records PEFT's log probabilities for two seeded adapters on SmolLM2-135M. It needs peft, torch and gguf."""

import json
import tempfile
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests.support.adapters import SMOL_ADAPTERS, SMOL_TOKENS, write_adapter

base, recorded = Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")).parent, {}
for name, settings in SMOL_ADAPTERS.items():
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        model = PeftModel.from_pretrained(model, write_adapter(Path(folder), base, **settings))
        logprobs = model(torch.tensor([SMOL_TOKENS])).logits[0].log_softmax(-1)
        recorded[name] = [round(logprobs[at, token].item(), 5) for at, token in enumerate(SMOL_TOKENS[1:])]
Path(__file__).with_name("adapters.json").write_text(json.dumps(recorded) + "\n")
