import numpy as np
import pytest

from shoal._errors import CheckpointError
from shoal.backends.contract import PoolReadout, Span
from shoal.backends.sampling.pooling import read_pooled
from shoal.checkpoints.locate import open_checkpoint
from shoal.models.spec import Sample
from shoal.text.tokenizers.tokenizer import read_vocabulary
from tests.backends.support import TOKENS, assert_close, load, open_stage, reference
from tests.support.serving import serving
from tests.support.tiny_models.retrieval import QUERY, RECORDS, TEXTS, record, write_retriever, write_retriever_gguf

CASES = sorted(path.stem for path in RECORDS.glob("*.json"))
WRITERS = {"safetensors": write_retriever, "gguf": write_retriever_gguf}


def files_with(result):
    cases = [case for case in CASES if result in record(case)]
    return [(case, kind) for case in cases for kind in WRITERS if kind == "safetensors" or "gguf" in record(case)]


def embed(served, texts, **more):
    return np.array([each["embedding"] for each in served.post("/v1/embeddings", input=texts, **more).json()["data"]])


@pytest.mark.parametrize(("case", "kind"), files_with("embeddings"))
def test_an_embedder_matches_sentence_transformers_whatever_quant_says(case, kind, tmp_path):
    expected = np.array(record(case)["embeddings"])
    with serving(WRITERS[kind](tmp_path, case), quant="q4_0", threads=1) as served:
        if kind == "gguf":  # which has no prompts, and is always normalised
            expected /= np.linalg.norm(expected, axis=1, keepdims=True)
        else:
            assert_close(embed(served, TEXTS[:2], input_type="search_query"), np.array(record(case)["queries"]))
            assert_close(embed(served, TEXTS[:2], input_type="passage"), np.array(record(case)["documents"]))
        together = embed(served, TEXTS)
        assert_close(together, expected)
        assert np.array_equal(together, [embed(served, text)[0] for text in TEXTS])


@pytest.mark.parametrize(("case", "kind"), [each for each in files_with("scores") if each != ("bert_reranker", "gguf")])
def test_a_reranker_matches_transformers_whatever_quant_says(case, kind, tmp_path):
    expected = record(case)["scores"]
    documents = [*TEXTS, TEXTS[-1] * 3][: len(expected)]  # the last is cut
    with serving(WRITERS[kind](tmp_path, case), quant="q4_0", threads=1) as served:
        results = served.post("/v1/rerank", query=QUERY, documents=documents).json()["results"]
        alone = served.post("/v1/rerank", query=QUERY, documents=documents[1:2]).json()["results"]
    scores = [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]
    np.testing.assert_allclose(scores, expected, atol=5e-4)
    assert alone[0]["relevance_score"] == scores[1]


@pytest.mark.parametrize("backend", ["cpu", "mlx", "torch", "openvino"])
@pytest.mark.parametrize(
    "case", ["mpnet", "embedding_gemma", "bert_reranker", "qwen3_embedding", "embedding_gemma2", "modern_bert_reranker"]
)
def test_each_back_end_matches_the_reference_or_refuses_by_name(case, backend, tmp_path):
    model = load(write_retriever(tmp_path, case))
    spec, tokens = model.spec, [token % 60 for token in TOKENS]
    readouts = [PoolReadout(spec.readout, size if spec.outputs_every_row else 1, second_text=5) for size in (9, 150)]
    pages = [[9]], [range(5)]
    spans = [Span(0, tokens[:size], *rest) for size, *rest in zip((9, 150), pages, readouts, strict=True)]
    refusal = {"mpnet": "relative position bias", "embedding_gemma2": "per-layer embeddings"}.get(case)
    refusal = "two-sided windows" if case in ("embedding_gemma", "modern_bert_reranker") else refusal
    if backend == "openvino" and refusal:
        from shoal.backends.openvino.requirements import requirements

        assert refusal in requirements(model, "CPU").refusal
        return

    def run(stage):
        rows = stage.forward(spans, None)
        return rows, np.array([np.frombuffer(each.embedding, "<f4") for each in read_pooled(stage, readouts, rows)])

    with open_stage(backend, model) as stage:
        for actual, expected in zip(run(stage), run(reference(model)), strict=True):
            assert_close(actual, expected, 0.005)


@pytest.mark.parametrize("case", ["bert", "xlm_roberta"])
def test_a_gguf_vocabulary_gives_the_ids_of_the_models_own(case, tmp_path):
    own, converted = (read_vocabulary(open_checkpoint(write(tmp_path, case))) for write in WRITERS.values())
    for text in [*TEXTS, QUERY, "", " a\n\tb ", "ÀÉ shoal, [SEP] </s>"]:
        assert converted.encode(text) == own.encode(text)
    assert converted.pair_frame == own.pair_frame


def test_an_old_gguf_file_with_no_pooling_type_or_case_flag_gets_the_mean_of_lower_case_text(tmp_path):
    dropped = dict.fromkeys(["bert.pooling_type", "tokenizer.ggml.normalizer.lowercase"])
    with serving(write_retriever_gguf(tmp_path, "bert", **dropped), threads=1) as served:
        assert_close(embed(served, TEXTS), np.array(record("bert")["embeddings"]))


def test_a_qwen3_chat_model_is_no_reranker(tmp_path):
    assert load(write_retriever(tmp_path, "qwen3_reranker").rename(tmp_path / "Qwen3-tiny")).spec.readout == Sample()


def test_a_bert_reranker_that_the_converter_left_without_its_pooler_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match=r"lacks the pooler.*safetensors"):
        load(write_retriever_gguf(tmp_path, "bert_reranker"))


def modules(*kinds):
    return {"modules": [{"type": kind.partition("_")[2], "path": kind} for kind in kinds]}


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("bert", modules("0_Transformer", "1_Pooling", "2_LayerNorm"), "LayerNorm"),
        ("bert", modules("0_Transformer", "../1_Pooling"), "a folder beside it"),
        ("bert", {"1_Pooling/config": {"pooling_mode_max_tokens": True}}, "mean.max"),
        ("bert", {"1_Pooling/config": {"include_prompt": False}}, "include_prompt"),
        ("bert", {"config_sentence_transformers": {"default_prompt_name": "other"}}, "default_prompt_name"),
        ("bert", {"config": {"position_embedding_type": "relative_key"}}, "position_embedding_type"),
        ("bert_dense", {"2_Dense/config": {"activation_function": "torch.nn.ReLU"}}, "activation_function"),
        ("nomic_bert", {"config": {"moe_every_n_layers": 2}}, "moe_every_n_layers"),
        ("nomic_bert", {"config": {"rotary_emb_interleaved": True}}, "rotary_emb_interleaved"),
        ("qwen3_embedding", {"1_Pooling/config": {"pooling_mode": "mean"}}, "only by its last token"),
        ("qwen3_embedding", {"config": {"is_causal": False}}, "is_causal"),
    ],
)
def test_a_setting_that_would_change_the_embedding_is_refused_by_name(case, changes, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        load(write_retriever(tmp_path, case, **changes))


def test_dense_layers_download_with_their_model(hub, tmp_path):
    folder = write_retriever(tmp_path, "embedding_gemma")
    hub.repositories["team/tiny"] = {
        file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*.*")
    }
    with serving("team/tiny", threads=1) as served:
        assert_close(embed(served, TEXTS), np.array(record("embedding_gemma")["embeddings"]))
