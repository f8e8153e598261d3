"""What transformers says of a config: its checkpoint's tensors, and its log probabilities."""

import copy
import json
import math
import re

import torch
import transformers
from safetensors import safe_open
from transformers.core_model_loading import revert_weight_conversion

from tests.expected.record.manifests import fold, rounded_logprobs
from tests.support.tiny_models.recorded import TOKENS

torch.set_grad_enabled(False)
torch.set_num_threads(1)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def _model_class(config):
    return getattr(transformers, config["architectures"][0])


def _new_model(config):
    settings = {key: value for key, value in copy.deepcopy(config).items() if key != "quantization_config"}
    return _model_class(config)(_model_class(config).config_class.from_dict(settings))


def describe(case, folder):
    _new_model(case.config).save_pretrained(folder, save_original_format=not case.native)
    with safe_open(folder / "model.safetensors", "pt") as file:
        tensors = {name: ["F32", file.get_slice(name).get_shape()] for name in sorted(file.keys())}
        integers = {
            name: file.get_tensor(name).tolist() for name in tensors if file.get_slice(name).get_dtype() == "I64"
        }
    if case.edit:
        case.edit(tensors)
    return ({"integers": integers} if integers else {}) | {
        "transformers": transformers.__version__,
        "config": json.loads((folder / "config.json").read_text()) if case.native else case.config,
        "seed": case.seed,
        "ranges": case.ranges,
        "tensors": fold(tensors),
    }


def logprobs(folder, case):
    options = {
        "dtype": torch.float32,
        "attn_implementation": "eager",
        "output_loading_info": True,
        "use_kernels": False,
    }
    model, report = _model_class(case.config).from_pretrained(folder, **options | dict(case.load_options))
    assert not report["missing_keys"] and all(re.search(case.unread, name) for name in report["unexpected_keys"]), (
        report
    )
    return rounded_logprobs(model.eval()(torch.tensor([TOKENS]), use_cache=False).logits[0].float())


def describe_published(published):
    with torch.device("meta"):
        model = _new_model(published.config)
    state = {name: value for name, value in model.state_dict().items() if name not in model.all_tied_weights_keys}
    weights = {name: value for name, value in state.items() if value.dtype != torch.int64}
    count = sum(math.prod(value.shape) for name, value in weights.items() if not re.search(published.unused, name))
    tensors = {name: ["BF16", list(value.shape)] for name, value in revert_weight_conversion(model, state).items()}
    if published.edit:
        published.edit(tensors)
    record = {"source": published.source, "config": published.config, "parameters": count, "tensors": fold(tensors)}
    for name, module in model.named_modules():
        if hasattr(module, "head_offsets"):  # Qwen4's n-gram table, whose hash is stored. Any multipliers will do.
            record["integers"] = {
                f"{name}.ngram_heads_offsets": module.head_offsets,
                f"{name}.ngram_heads_vocab_sizes": module.head_vocab_sizes,
                f"{name}.layer_multipliers": [1] * module.ngram_size,
            }
    return record
