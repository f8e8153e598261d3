"""Writes what transformers gives for tiny Gemma 3 and Idefics3 models with pictures, through their own processors.

It also checks that the tests' mmproj files are what llama.cpp's converters write. From the repository's root, with
torch, transformers, pillow, ml_dtypes and the converter's needs installed:

    python -m tests.expected.make_fixed_towers PATH/TO/llama.cpp
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers

from tests.expected.make_families import logprobs, write
from tests.support.tiny_models.fixed_towers import PICTURES, drawn, write_mmproj, write_tower_model

# LLaVA's converter expects CLIP's layers under `vision_model`, where transformers 4 had them.
_AS_TRANSFORMERS_4 = """
import runpy, sys, torch, transformers
kind = transformers.CLIPVisionModel
kind.vision_model = property(lambda self: self)
load = kind.from_pretrained
def loaded(folder):
    model = load(folder)
    model.state_dict = lambda: torch.nn.Module.state_dict(model, prefix="vision_model.")
    return model
kind.from_pretrained = loaded
del sys.argv[0]
runpy.run_path(sys.argv[0])
"""


def processor_of(folder, kind):
    pictures = getattr(transformers, f"{kind.title()}ImageProcessorPil").from_pretrained(folder)
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, **(names if kind == "gemma3" else {}))
    if kind == "gemma3":
        return transformers.Gemma3Processor(pictures, tokenizer, image_seq_length=36)
    return transformers.Idefics3Processor(pictures, tokenizer, image_seq_len=4)


def score(folder, kind):
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    processor = processor_of(folder, kind)
    chat = [{"role": "user", "content": [*[{"type": "image"}] * len(PICTURES), {"type": "text", "text": "Well?"}]}]
    text = processor.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    inputs = processor(text=text, images=[drawn()], return_tensors="pt")
    tokens = inputs.input_ids[0].tolist()
    return {"tokens": tokens, "logprobs": logprobs(model.eval()(**inputs).logits[0].detach(), tokens)}


def convert(llama_cpp, folder, kind):
    """LLaVA's converter is an older one, which takes a CLIP model and a projector."""
    path = folder / "mmproj-model-f32.gguf"
    if kind == "llava":
        whole, clip = transformers.LlavaForConditionalGeneration.from_pretrained(folder).model, folder / "clip"
        whole.vision_tower.save_pretrained(clip)
        shutil.copy(folder / "preprocessor_config.json", clip)
        projector = whole.multi_modal_projector.state_dict(prefix="multi_modal_projector.")
        torch.save(projector, clip / "projector.pt")
        script = "tools/mtmd/legacy-models/convert_image_encoder_to_gguf.py"
        flags = [
            "-m",
            clip,
            "--llava-projector",
            clip / "projector.pt",
            "--clip-model-is-vision",
            "--use-f32",
            "-o",
            folder,
        ]
    else:
        script, flags = "convert_hf_to_gguf.py", [folder, "--mmproj", "--outtype", "f32", "--outfile", path]
    subprocess.run(
        [sys.executable, *(["-c", _AS_TRANSFORMERS_4] if kind == "llava" else []), llama_cpp / script, *flags],
        check=True,
    )
    return path


def check_same(ours, theirs):
    ours, theirs = gguf.GGUFReader(ours), gguf.GGUFReader(theirs)
    for key in [
        key for key in ours.fields if key.startswith("clip.") and "image_mean" not in key and "image_std" not in key
    ]:
        assert ours.fields[key].contents() == theirs.fields[key].contents(), key
    tensors = {each.name: each.data for each in theirs.tensors}
    assert tensors.keys() == {each.name for each in ours.tensors}, tensors.keys() ^ {each.name for each in ours.tensors}
    for each in ours.tensors:
        np.testing.assert_allclose(each.data, tensors[each.name], atol=1e-3, err_msg=each.name)  # some stay F16


if __name__ == "__main__":
    cases = {"transformers": transformers.__version__}
    with tempfile.TemporaryDirectory() as temporary:
        folders = {kind: write_tower_model(Path(temporary, kind), kind) for kind in ("gemma3", "idefics3", "llava")}
        write("fixed-towers.json", cases | {kind: score(folders[kind], kind) for kind in ("gemma3", "idefics3")})
        for kind, folder in folders.items():
            check_same(write_mmproj(folder / "ours.gguf", folder), convert(Path(sys.argv[1]), folder, kind))
