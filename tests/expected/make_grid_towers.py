"""Records what transformers gives for tiny models whose towers read any shape, through their own processors.

It also checks that the tests' mmproj files are what llama.cpp's converter writes. From the repository's root, with
torch, torchvision, transformers, pillow, ml_dtypes and the converter's needs installed:

    python -m tests.expected.make_grid_towers PATH/TO/llama.cpp [FOLDER TO KEEP THE FILES IN]

The variable CASES may have a pattern of the names to record.
"""

# ruff: noqa: E402
import os
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]  # the converter needs its own gguf package

import convert_hf_to_gguf as converter
import gguf
import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.muse_glimmer.image_processing_muse_glimmer import smart_resize as muse_size
from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from tests.expected.record import from_transformers
from tests.expected.record.case import Case
from tests.expected.record.manifests import write
from tests.support.tiny_models import recorded
from tests.support.tiny_models.grid_towers import CASES, SHAPES, noise, write_mmproj, write_model

FOLDER = recorded.MANIFESTS / "grid_towers"
# As in Qwen3.5's, a head's size is no power of two, and the MLP's is no whole block.
_SIZES = {"hidden_size": 48, "intermediate_size": 80, "patch_size": 4}
_LAYERS = {"num_hidden_layers": 3, "num_attention_heads": 2}  # with fewer, the converter has no name for `mm.2`
_COLOURS = {"image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.3, 0.4]}
_QWEN = (
    _SIZES | {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 36},
    {"image_token_id": 260, "vision_start_token_id": 261, "vision_end_token_id": 262, "video_token_id": 263},
    _COLOURS | {"patch_size": 4, "merge_size": 2, "size": {"shortest_edge": 500, "longest_edge": 4000}},
)
_GEMMA = _SIZES | _LAYERS | {"num_key_value_heads": 2, "head_dim": 24, "position_embedding_size": 840}
_GEMMA_REST = (
    {"image_token_id": 260, "boi_token_id": 261, "eoi_token_id": 262, "video_token_id": 263},
    {"patch_size": 4, "max_soft_tokens": 70, "image_mean": [0.0] * 3, "image_std": [1.0] * 3},
)
# vision_config, the rest of config.json, and preprocessor_config.json
SETTINGS = {
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "qwen4_exp": _QWEN,
    "qwen3_vl": (_QWEN[0] | {"depth": 3, "deepstack_visual_indexes": [0, 1]}, *_QWEN[1:]),
    "qwen2_5_vl": (
        _SIZES
        | {"depth": 4, "num_heads": 2, "out_hidden_size": 64, "fullatt_block_indexes": [1, 3], "window_size": 24},
        *_QWEN[1:],
    ),
    "muse_glimmer": (
        _SIZES | _LAYERS | {"num_hidden_layers": 5, "pos_emb_height": 5, "pos_emb_width": 5, "merge_size": 2},
        {"image_token_id": 260, "video_token_id": 263, "out_hidden_size": 192, "projector_hidden_size": 32},
        _COLOURS | {"patch_size": 4, "max_image_tokens": 60},
    ),
    "ministral3": (
        _SIZES | _LAYERS | {"model_type": "pixtral", "head_dim": 24, "image_size": 96, "hidden_act": "silu"},
        {"image_token_index": 260, "spatial_merge_size": 2},
        _COLOURS | {"patch_size": 4, "size": {"longest_edge": 96}},
    ),
    "gemma4_e2b": (_GEMMA | {"use_clipped_linears": True}, *_GEMMA_REST),
    "gemma4_moe": (_GEMMA | {"standardize": True}, *_GEMMA_REST),
}
_RANGES = {
    r"put_min$": (-2, -1),
    r"put_max$": (1, 2),
    r"std_bias": (-3, 3),
    r"patch_embed\.proj\.weight|patch_conv": (-0.2, 0.2),
    r"pos_embed|position_embedding": (-1, 1),
    r"merger\.norm\.weight|merger_list.*norm\.weight": (0.5, 1.5),
}


def muse_pictures(folder):
    """Its only image processor resizes with torchvision, whose Lanczos filter rounds otherwise than Pillow's."""
    processor = transformers.MuseGlimmerImageProcessor.from_pretrained(folder)

    def resize(images, patch_size, merge_size, max_tokens, **_):
        size = muse_size(*images.shape[-2:], patch_size * merge_size, max_tokens)[::-1]
        scaled = [
            Image.fromarray(each.permute(1, 2, 0).numpy()).resize(size, Image.Resampling.LANCZOS) for each in images
        ]
        return torch.tensor(np.array(scaled)).permute(0, 3, 1, 2).contiguous()

    processor.resize = resize
    return processor


def processor_of(folder, case):
    """The processors for video and sound need more libraries, and play no part."""
    names = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"} if "gemma" in case else {}
    names |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"} if names else {}
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, **names)
    with mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
        if "muse" in case:
            return transformers.MuseGlimmerProcessor(muse_pictures(folder), None, tokenizer)
        if "qwen" in case:
            return transformers.Qwen3VLProcessor(
                transformers.Qwen2VLImageProcessorPil.from_pretrained(folder), tokenizer, None
            )
        if "gemma" in case:
            pictures = transformers.Gemma4ImageProcessorPil.from_pretrained(folder)
            return transformers.Gemma4Processor(None, pictures, tokenizer, None)
        pictures = transformers.PixtralImageProcessorPil.from_pretrained(folder)
        return transformers.PixtralProcessor(pictures, tokenizer, patch_size=4, spatial_merge_size=2)


def score(folder, case):
    """For a chat with a picture of each shape: its tokens' log probabilities, and a few of each picture's values."""
    options = {
        "dtype": torch.float32,
        "attn_implementation": "eager",
        "output_loading_info": True,
        "use_kernels": False,
    }
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(folder, **options)
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    processor = processor_of(folder, case)
    chat = [{"role": "user", "content": [*[{"type": "image"}] * len(SHAPES), {"type": "text", "text": "Well?"}]}]
    text = processor.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    inputs = processor(text=text, images=[[noise(size) for size in SHAPES]], padding=False, return_tensors="pt")
    tokens = inputs.input_ids[0]
    table = model.eval()(**inputs).logits[0].double().log_softmax(-1)
    own = {key: value for key, value in inputs.items() if key.startswith(("pixel_values", "image_"))}
    rows = torch.cat(list(model.get_image_features(**own, return_dict=True).pooler_output)).double()
    return {
        "tokens": tokens.tolist(),
        "logprobs": table[torch.arange(len(tokens) - 1), tokens[1:]].numpy().round(4).tolist(),
        "diagonal": rows.numpy()[np.arange(len(rows)), np.arange(len(rows)) % 64].round(4).tolist(),
    }


def record(case, root):
    base, (vision, more, processor) = recorded.manifest(case), SETTINGS[case]
    config, larger = (
        base["config"] | more | {"vision_config": vision},
        {"vocab_size": 264, "vocab_size_per_layer_input": 264},
    )
    config |= {"text_config": config["text_config"] | larger} if "text_config" in config else larger
    manifest = from_transformers.describe(Case(config, ranges=_RANGES | base["ranges"]), root / f"{case}.saved")
    manifest["processor"] = processor
    folder, path = write_model(root / case, case, manifest), root / f"{case}.gguf" / "mmproj-F32.gguf"
    path.parent.mkdir(exist_ok=True)
    with mock.patch.object(sys, "argv", ["", str(folder), "--mmproj", "--outtype", "f32", "--outfile", str(path)]):
        converter.main()
    theirs = gguf.GGUFReader(path)
    fields = {key: field for key, field in theirs.fields.items() if key.startswith("clip.")}
    manifest["mmproj"] = {key: [each.contents(), *(kind.name for kind in each.types)] for key, each in fields.items()}
    ours = {each.name: each.data for each in gguf.GGUFReader(write_mmproj(root / "ours", folder, manifest)).tensors}
    for each in theirs.tensors:
        if each.name != "v.token_embd.img_break":
            np.testing.assert_allclose(ours.pop(each.name), each.data, atol=1e-3, err_msg=each.name)  # some are F16
    assert not ours
    write(FOLDER / f"{case}.json", manifest | score(folder, case))


def sizes():
    """What each processor scales pictures to at the published settings, with Qwen3.5's area limited to 1,024 tokens."""
    drawn = np.exp(np.random.RandomState(0).uniform(np.log(45), np.log(4500), (60, 2))).astype(int).tolist()
    found = []
    for width, height in [*drawn, (1, 1), (3, 290), (4000, 41), (48, 80), (1024, 1024), (1920, 1080), (3000, 400)]:
        scaled = [
            smart_resize(height, width, 32, 256**2, 1024**2),
            get_resize_output_image_size(np.empty((0, height, width)), 1540, 28, "channels_first"),
            *(get_aspect_ratio_preserving_size(height, width, 16, 9 * tokens, 3) for tokens in (280, 70)),
            muse_size(height, width, 28, 1024),
        ]
        found.append([[width, height], *(each[::-1] for each in scaled)])
    return {"transformers": transformers.__version__, "sizes": found}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    write(FOLDER / "sizes.json", sizes())
    with tempfile.TemporaryDirectory() as temporary:
        for case in filter(re.compile(os.environ.get("CASES", "")).search, CASES):
            record(case, Path([*sys.argv[2:], temporary][0]))
