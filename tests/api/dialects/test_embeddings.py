from concurrent.futures import ThreadPoolExecutor

import numpy as np
import ollama
import pytest

from tests.support.expected import FAMILIES
from tests.support.models import MINILM
from tests.support.serving import serving
from tests.support.tiny_models.families import write_bert
from tests.support.tiny_models.retrieval import TEXTS, record, write_retriever

SENTENCES = FAMILIES["sentences"]


@pytest.fixture(scope="module")
def minilm():
    with serving(MINILM) as served:
        yield served


def embed(served, texts, **more):
    return np.array(
        [each.embedding for each in served.openai.embeddings.create(model="default", input=texts, **more).data]
    )


def test_minilm_is_within_cosine_0_999_of_sentence_transformers_in_every_form(minilm):
    vectors = embed(minilm, SENTENCES)  # the client asks for base64
    assert np.array_equal(vectors, embed(minilm, SENTENCES, encoding_format="float"))
    truncated = np.array(ollama.Client(minilm.url).embed(MINILM, [*SENTENCES, SENTENCES[-1] * 10]).embeddings)
    assert np.array_equal(vectors, truncated[:-1])
    assert (truncated * FAMILIES["minilm"]).sum(axis=1).min() > 0.999


@pytest.mark.parametrize(("pooling", "normalised"), [("mean_tokens", True), ("cls_token", False), ("max_tokens", True)])
def test_each_pooling_matches_sentence_transformers(pooling, normalised, tmp_path):
    with serving(write_bert(tmp_path, pooling, normalised), quant="none") as served:
        np.testing.assert_allclose(embed(served, SENTENCES), FAMILIES[f"bert {pooling}"], atol=0.005)


def test_requests_share_steps_whole_and_keep_their_bits(minilm, steps):
    texts = [
        "A shared opening that fills more than one page of sixteen tokens by itself. " * (1 + n % 9) + str(n)
        for n in range(24)
    ]
    alone = [embed(minilm, text) for text in texts]
    steps.seen.clear()
    with ThreadPoolExecutor(12) as pool:
        assert np.array_equal(list(pool.map(lambda text: embed(minilm, text), texts)), alone)
    assert len(steps.seen) < sum(map(len, steps.seen)) == len(texts)


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/embeddings", {"input": ["a", "a " * 300]}, "input[1] has 302 tokens and this model reads 256"),
        ("/api/embed", {"input": "a " * 300, "truncate": False}, "302 tokens"),
        ("/v1/embeddings", {"input": [[9906, 1917]]}, "own token ids"),
        ("/v1/embeddings", {"input": []}, "input must be text"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "384 dimensions"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "384 dimensions"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "query"}, "no prompt named"),
        ("/v1/completions", {"prompt": "a"}, "writes no text"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "writes no text"),
    ],
)
def test_what_an_encoder_cannot_do_is_a_400(minilm, path, body, message):
    response = minilm.post(path, **body)
    assert (response.status_code, message in response.text) == (400, True)


def test_a_language_model_gives_no_embeddings(tiny_server):
    assert "gives no embeddings" in tiny_server.post("/v1/embeddings", input="a").json()["error"]["message"]


def test_the_older_ollama_route_and_llama_cpps_give_the_same_embedding(minilm):
    (vector,) = embed(minilm, ["hello world"])
    assert np.array_equal(ollama.Client(minilm.url).embeddings(MINILM.upper(), "hello world").embedding, vector)
    parts = {"content": [{"type": "text", "text": text} for text in ("hello ", "world")]}
    native = minilm.post("/embeddings", content=["hello world", {"prompt_string": "hello world"}, parts]).json()
    np.testing.assert_allclose([each["embedding"] for each in native], [[vector]] * 3, atol=1e-6)


def test_dimensions_keeps_the_first_values_at_length_1(minilm):
    first = embed(minilm, "hello")[:, :32]
    shorter = embed(minilm, "hello", dimensions=32)
    np.testing.assert_allclose(shorter, first / np.linalg.norm(first), atol=1e-6)
    assert np.array_equal(shorter, ollama.Client(minilm.url).embed(MINILM, "hello", dimensions=32).embeddings)


def test_a_named_prompt_replaces_the_default_one(tmp_path):
    folder = write_retriever(tmp_path, "bert", config_sentence_transformers={"default_prompt_name": "document"})
    with serving(folder, threads=1) as served:
        for fields, key in [
            ({}, "documents"),
            ({"input_type": "other"}, "documents"),
            ({"prompt_name": "query"}, "queries"),
        ]:
            np.testing.assert_allclose(embed(served, TEXTS[:2], extra_body=fields), record("bert")[key], atol=0.002)


def test_a_decoders_long_text_is_cut_before_its_end_token(tmp_path):
    with serving(write_retriever(tmp_path, "qwen3_embedding"), ctx_size=64, threads=1) as served:
        assert np.array_equal(served.post("/api/embed", input="a" * 99).json()["embeddings"], embed(served, "a" * 63))
        assert "which end with" in served.post("/v1/embeddings", input=[[1, 2]]).text
