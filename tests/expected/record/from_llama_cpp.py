"""Runs llama.cpp's converter, and llama.cpp."""

import logging
import os
import sys
from contextlib import nullcontext
from unittest import mock

import convert_hf_to_gguf as converter
import gguf
import llama_cpp as llama
import numpy as np

from tests.expected.record.manifests import fold, rounded_logprobs
from tests.support.models import END, add_tokenizer
from tests.support.tiny_models.recorded import TOKENS

_log = []
_KEEP_LOG = llama.llama_log_callback(lambda level, text, _: _log.append(text.decode(errors="replace")))

logging.basicConfig(level=logging.ERROR)
llama.llama_log_set(_KEEP_LOG, None)
llama.llama_backend_init()


def convert(folder, path, layout):
    """Only the vocabulary is not the converter's work, since it knows no tiny tokenizer."""
    settings = converter.ModelBase.load_hparams(folder, False)
    kind = converter.get_model_class(converter.get_model_architecture(settings, converter.ModelType.TEXT))
    is_fourth = settings.get("text_config", {}).get("model_type") == "mistral4"
    kind = getattr(
        kind, "Mistral4Model" if is_fourth else "Ministral3Model", kind
    )  # Mistral 3's class hands its work on
    with (
        mock.patch.object(kind, "set_vocab", lambda self: add_tokenizer(self.gguf_writer, folder, "gpt-2", END)),
        mock.patch.object(kind, "no_mtp", kind.no_mtp),  # --no-mtp sets it for good
        mock.patch.object(sys, "argv", ["", str(folder), "--outfile", str(path), "--outtype", "f32", *layout.flags]),
        mock.patch("transformers.AutoConfig.from_pretrained", side_effect=KeyError)
        if layout.raw_config
        else nullcontext(),
    ):
        converter.main()
    return path


def describe(path, edit):
    reader = gguf.GGUFReader(path)
    metadata = {
        key: [field.contents(), *(kind.name for kind in field.types)]
        for key, field in reader.fields.items()
        if not key.startswith(("GGUF.", "general.", "tokenizer."))
    }
    tensors = {each.name: [each.tensor_type.name, each.shape.tolist()[::-1]] for each in reader.tensors}
    if edit:
        edit(metadata, tensors)
    return {
        "llama-cpp-python": llama.__version__,
        "architecture": reader.fields["general.architecture"].contents(),
        "metadata": metadata,
        "tensors": fold(tensors),
        # These come from the config, and are no weights.
        "values": {each.name: each.data.tolist() for each in reader.tensors if each.name.startswith("rope_")},
    }


def logprobs(path):
    """With keys and values in float32, so that no rounding tips a router."""
    _log.clear()
    model = llama.llama_model_load_from_file(os.fsencode(path), llama.llama_model_default_params())
    assert model, "".join(_log[-6:])
    settings = llama.llama_context_default_params()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = 512, 1, 1
    settings.type_k = settings.type_v = llama.GGML_TYPE_F32
    settings.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
    context, batch = llama.llama_init_from_model(model, settings), llama.llama_batch_init(len(TOKENS), 0, 1)
    batch.n_tokens = len(TOKENS)
    for i, token in enumerate(TOKENS):
        batch.token[i], batch.pos[i], batch.n_seq_id[i], batch.seq_id[i][0], batch.logits[i] = token, i, 1, 0, True
    assert context and not llama.llama_decode(context, batch), "".join(_log[-6:])
    shape = len(TOKENS), llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    result = rounded_logprobs(np.ctypeslib.as_array(llama.llama_get_logits(context), shape))
    llama.llama_batch_free(batch)
    llama.llama_free(context)
    llama.llama_model_free(model)
    return result
