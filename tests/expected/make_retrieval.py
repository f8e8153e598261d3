"""Records what sentence-transformers and transformers give for tiny embedders and rerankers, and their GGUF layouts.

From the repository's root, with sentence-transformers, ml_dtypes and the needs of llama.cpp's converter installed:

    python -m tests.expected.make_retrieval PATH/TO/llama.cpp

The variable CASES may have a pattern of the names to record.
"""

# ruff: noqa: E402

import json
import logging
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
import sentencepiece
import tokenizers
import torch
import transformers
from conversion.base import TextModel
from conversion.gemma import Gemma4Model
from safetensors.numpy import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.expected.record.manifests import fold
from tests.support.tiny_models.retrieval import QUERY, RECORDS, TEXTS, write_retriever

SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
BERT, ROBERTA = {"max_position_embeddings": 256}, {"max_position_embeddings": 258, "type_vocab_size": 1}
DECODER = {"num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 640, "tie_word_embeddings": True}
GEMMA = DECODER | {"use_bidirectional_attention": True, "query_pre_attn_scalar": 32, "num_hidden_layers": 6}
GEMMA_2 = {"num_key_value_heads": 2, "head_dim": 16, "global_head_dim": 32, "sliding_window": 12, "embedding_dim": 48}
GEMMA_2 |= {"num_hidden_layers": 3, "hidden_size_per_layer_input": 32, "max_position_embeddings": 640}
MODERN = {"num_hidden_layers": 4, "local_attention": 24, "max_position_embeddings": 256}
MODERN |= {"bos_token_id": 257, "cls_token_id": 257, "eos_token_id": 258, "sep_token_id": 258}
ONE_LABEL = {"id2label": {"0": "LABEL_0"}}
# The keys of Nomic's own config.json, which the converter reads.
NOMIC = {"n_embd": 32, "n_inner": 64, "n_layer": 2, "n_head": 2, "n_positions": 8192, "max_trained_positions": 2048}
NOMIC |= {"activation_function": "swiglu", "rotary_emb_fraction": 1.0, "rotary_emb_scale_base": None}
NOMIC |= dict.fromkeys(("causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm"), False)
NOMIC |= {"rotary_emb_interleaved": False, "rotary_emb_base": 1000, "layer_norm_epsilon": 1e-12}
PROMPTS = {"query": "query: ", "document": "text: "}
# case: transformers' class, the tokenizer, the config, and the modules after the transformer
CASES = {
    "bert": ("BertModel", "wordpiece", BERT, ["mean_tokens", "Normalize"]),
    "bert_dense": ("BertModel", "wordpiece", BERT, ["cls_token", (24, "activation.Tanh"), "Normalize"]),
    "xlm_roberta": ("XLMRobertaModel", "unigram", ROBERTA, ["cls_token", "Normalize"]),
    "xlm_roberta_plain": ("XLMRobertaForMaskedLM", "unigram", ROBERTA, []),
    "mpnet": ("MPNetModel", "wordpiece", {"max_position_embeddings": 258}, ["mean_tokens", "Normalize"]),
    "nomic_bert": ("NomicBertModel", "wordpiece", NOMIC, ["mean_tokens"]),
    "qwen3_embedding": ("Qwen3Model", "bytes", DECODER, ["lasttoken", "Normalize"]),
    "embedding_gemma": (
        "Gemma3TextModel",
        "bytes",
        GEMMA | {"sliding_window": 24},
        ["mean_tokens", (64, "linear.Identity"), (32, "linear.Identity"), "Normalize"],
    ),
    "embedding_gemma2": ("EmbeddingGemma2Model", "bytes", GEMMA_2, ["mean_tokens", "Normalize"]),
    "modern_bert": ("ModernBertModel", "framed_bytes", MODERN, ["cls_token", "Normalize"]),
    "modern_bert_reranker": (
        "ModernBertForSequenceClassification",
        "framed_bytes",
        MODERN | ONE_LABEL | {"classifier_pooling": "mean"},
        [],
    ),
    "bert_reranker": ("BertForSequenceClassification", "wordpiece", BERT | ONE_LABEL, []),
    "bert_reranker_two_labels": ("BertForSequenceClassification", "wordpiece", BERT, []),
    "xlm_roberta_reranker": ("XLMRobertaForSequenceClassification", "unigram", ROBERTA | ONE_LABEL, []),
    "qwen3_reranker": ("Qwen3ForCausalLM", "bytes", DECODER, []),
    "qwen3_reranker_classifier": ("Qwen3ForSequenceClassification", "bytes", DECODER | ONE_LABEL, []),
}
NOT_CONVERTED = ("bert_dense", "xlm_roberta_plain", "mpnet", "bert_reranker_two_labels", "qwen3_reranker_classifier")
# As Qwen3-Reranker's model card has it.
QWEN3_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: Given a web '
    "search query, retrieve relevant passages that answer the query\n<Query>: {}\n<Document>: {}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def word_piece(folder):
    letters = list("abcdefghijklmnopqrstuvwxyz")
    tokens = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *".,;:?!", *letters, *(f"##{each}" for each in letters)]
    vocabulary = {token: index for index, token in enumerate([*tokens, "swim", "##ish", "where"])}
    return transformers.BertTokenizer(vocab=vocabulary)


def unigram(folder):
    """It normalises one ligature, and so has a small table for that."""
    (folder / "rules.tsv").write_text("FB01\t66 69\n")
    with (folder / "sentencepiece.bpe.model").open("wb") as file:
        options = {"vocab_size": 36, "hard_vocab_limit": False, "normalization_rule_tsv": folder / "rules.tsv"}
        sentences = iter([QUERY, *TEXTS[:2], "query: text: one fish, two"])
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=sentences, model_writer=file, minloglevel=2, **options
        )
    return transformers.XLMRobertaTokenizer.from_pretrained(folder, model_max_length=256)


def byte_level(folder):
    """Like Qwen3-Embedding's, it ends each text with <|endoftext|>."""
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ye", "yes", "no"]
    merges = [("y", "e"), ("ye", "s"), ("n", "o")]
    tokenizer = transformers.Qwen2Tokenizer(vocab={token: i for i, token in enumerate(tokens)}, merges=merges)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    ends = [("<|endoftext|>", tokenizer.eos_token_id)]
    frame = tokenizers.processors.TemplateProcessing(single="$A <|endoftext|>", special_tokens=ends)
    tokenizer.backend_tokenizer.post_processor = frame
    return tokenizer


def framed_bytes(folder):
    """Like ModernBERT's, it has BERT's frame around byte-level BPE."""
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "sh"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(tokens)}, [("s", "h")]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["[CLS]", "[SEP]", "[PAD]"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="[CLS] $A [SEP]", pair="[CLS] $A [SEP] $B [SEP]", special_tokens=[("[CLS]", 257), ("[SEP]", 258)]
    )
    names = {"cls_token": "[CLS]", "sep_token": "[SEP]", "pad_token": "[PAD]"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names)


def module_files(modules):
    files, kinds, width = {}, {"": "Transformer"}, SHAPE["hidden_size"]
    for number, module in enumerate(modules, 1):
        kind = "Pooling" if number == 1 else "Dense" if isinstance(module, tuple) else module
        kinds[path := f"{number}_{kind}"] = kind
        if kind == "Pooling":
            modes = {f"pooling_mode_{mode}": mode == module for mode in ("mean_tokens", module)}
            files[f"{path}/config.json"] = modes | {"word_embedding_dimension": width}
        elif kind == "Dense":
            outputs, has_bias = module[0], "Tanh" in module[1]
            sizes = {"in_features": width, "out_features": outputs, "bias": has_bias}
            files[f"{path}/config.json"] = sizes | {"activation_function": f"torch.nn.modules.{module[1]}"}
            bias = {"linear.bias": [outputs]} if has_bias else {}
            files[f"{path}/model.safetensors"], width = {"linear.weight": [outputs, width]} | bias, outputs
    files["modules.json"] = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(kinds.items())
    ]
    return files | {"config_sentence_transformers.json": {"prompts": PROMPTS}} if modules else {}


def results(case, folder):
    if "reranker" not in case:
        # EmbeddingGemma 2's processor would need the settings for pictures and sound, which play no part.
        with mock.patch.object(
            transformers.AutoProcessor, "from_pretrained", transformers.AutoTokenizer.from_pretrained
        ):
            model = SentenceTransformer(str(folder))
        found = {"embeddings": model.encode(TEXTS), "queries": model.encode_query(TEXTS[:2])}
        return found | {"documents": model.encode_document(TEXTS[:2])}
    if "qwen3" not in case:
        logits = CrossEncoder(str(folder)).predict(
            [(QUERY, text) for text in [*TEXTS, TEXTS[-1] * 3]],
            activation_fn=torch.nn.Identity(),
            convert_to_tensor=True,
        )
        return {"scores": logits.sigmoid() if logits.ndim == 1 else logits.softmax(1)[:, 1]}
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(folder),
        getattr(transformers, CASES[case][0]).from_pretrained(folder),
    )
    prompts = [tokenizer.encode(QWEN3_PROMPT.format(QUERY, text), add_special_tokens=False) for text in TEXTS]
    logits = torch.stack([model(torch.tensor([prompt])).logits[0][-1] for prompt in prompts])
    return {
        "scores": logits.sigmoid()
        if logits.ndim == 1
        else logits[:, tokenizer.convert_tokens_to_ids(["yes", "no"])].softmax(1)[:, 0]
    }


def converted(folder, pre_tokenizer):
    """Each tensor is recorded as the rows of the checkpoint's that it was made from."""
    path = folder / "model.gguf"
    flags = ["--outfile", str(path), "--outtype", "f32", "--sentence-transformers-dense-modules"]
    with (
        mock.patch.object(TextModel, "get_vocab_base_pre", lambda *_: pre_tokenizer),  # it knows no tiny tokenizer
        mock.patch.object(Gemma4Model, "set_vocab", TextModel._set_vocab_gpt2),
        mock.patch.object(sys, "argv", ["", str(folder), *flags]),
    ):
        converter.main()
    reader = gguf.GGUFReader(path)
    sources = {str(file.relative_to(folder)): load_file(file) for file in folder.rglob("*.safetensors")}

    def origin(tensor):
        for file, tensors in sources.items():
            for name, values in tensors.items():
                # RoBERTa's positions lose two rows, a reranker's head is those of yes and no, and Gemma's norms gain 1.
                for rows, added in ((0, 0), (2, 0), (0, 1), *[([257, 258], 0)] * (len(values) > 258)):
                    own = values[slice(rows, None) if isinstance(rows, int) else rows] + added
                    if np.array_equal(own.ravel(), tensor.data.ravel()):
                        return file, name, rows, added, tensor.shape.tolist()[::-1]
        raise LookupError(tensor.name)

    metadata = {
        key: [field.contents(), *(kind.name for kind in field.types)]
        for key, field in reader.fields.items()
        if not key.startswith(("GGUF.", "general."))
    }
    tensors = {tensor.name: origin(tensor) for tensor in reader.tensors}
    return {"architecture": reader.fields["general.architecture"].contents(), "metadata": metadata, "tensors": tensors}


def write(name, record):
    lines = (
        f'"{key}": {json.dumps(value, separators=(",", ":"), ensure_ascii=False)}' for key, value in record.items()
    )
    (RECORDS / name).parent.mkdir(parents=True, exist_ok=True)
    (RECORDS / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def record_cases(root, name, tokenizer):
    """Of one tokenizer, whose files and GGUF metadata are recorded once."""
    tokenizer.save_pretrained(root)
    shared = {"files": {file.name: json.loads(file.read_text()) for file in root.glob("tokenizer*.json")}, "gguf": {}}
    if not any(re.search(os.environ.get("CASES", ""), case) for case, each in CASES.items() if each[1] == name):
        return
    write(f"tokenizers/{name}", shared)
    for case, (architecture, own_tokenizer, settings, modules) in CASES.items():
        if own_tokenizer != name or not re.search(os.environ.get("CASES", ""), case):
            continue
        kind = getattr(transformers, architecture)
        config = SHAPE | {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id} | settings
        config = {"text_config": config} if case == "embedding_gemma2" else config
        kind(kind.config_class(**config)).save_pretrained(root / "saved")
        shapes = {key: list(value.shape) for key, value in load_file(root / "saved/model.safetensors").items()}
        files = {"config.json": json.loads((root / "saved/config.json").read_text()), "model.safetensors": fold(shapes)}
        record = {"folder": case, "tokenizer": name, "files": files | module_files(modules)}
        record["folder"] = "Qwen3-Reranker-tiny" if case == "qwen3_reranker" else case
        folder = write_retriever(root, record)
        record |= {key: np.round(np.array(value.tolist()), 5).tolist() for key, value in results(case, folder).items()}
        if case not in NOT_CONVERTED:
            for file in root.glob("*.model"):
                (folder / file.name).write_bytes(file.read_bytes())
            record["gguf"] = converted(folder, {"bytes": "qwen2", "framed_bytes": "modern-bert"}.get(name, "bert-bge"))
            metadata = record["gguf"]["metadata"]
            shared["gguf"] |= {
                key: metadata.pop(key)
                for key, value in list(metadata.items())
                if ".ggml." in key and value[1] == "ARRAY"
            }
        write(case, record)
    write(f"tokenizers/{name}", shared)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    torch.set_grad_enabled(False)
    for name, make in {
        "wordpiece": word_piece,
        "unigram": unigram,
        "bytes": byte_level,
        "framed_bytes": framed_bytes,
    }.items():
        with tempfile.TemporaryDirectory() as root:
            record_cases(Path(root), name, make(Path(root)))
