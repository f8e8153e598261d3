from concurrent.futures import ThreadPoolExecutor

import numpy as np
import ollama
import openai
import pytest

import shoal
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
    assert "gives no embeddings" in tiny_server.post("/v1/embeddings", model="tiny", input="a").text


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


def test_ollama_s_embed_has_length_1_whatever_the_model_s_modules(tmp_path):
    folder = write_bert(tmp_path, "cls_token", False)
    with serving(folder, threads=1) as served:
        (own,), client = embed(served, "hello"), ollama.Client(served.url)
        assert np.linalg.norm(own) > 2 and np.array_equal(client.embeddings("default", "hello").embedding, own)
        for size in (None, 8):
            unit = [own[:size] / np.linalg.norm(own[:size])]
            np.testing.assert_allclose(client.embed("default", "hello", dimensions=size).embeddings, unit, atol=1e-6)
        for fields in ({"normalize": True}, {"use_activation": True}, {"embd_normalize": 2}):
            assert np.linalg.norm(embed(served, "hello", extra_body=fields)) == pytest.approx(1)
        assert np.array_equal(
            served.post("/embeddings", content="hello", embd_normalize=-1).json()[0]["embedding"], [own]
        )
    with shoal.Engine(folder, threads=1) as engine:
        assert np.array_equal(engine.embed("hello"), own)


def test_a_model_that_normalises_refuses_to_leave_it_out(minilm):
    assert minilm.post("/v1/embeddings", input="a", normalize=False).json()["error"]["param"] == "normalize"


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate": True}, "a " * 200 + "b " * 54),
        ({"truncation": True}, "a " * 200 + "b " * 54),
        ({"truncate": "END"}, "a " * 200 + "b " * 54),
        ({"truncate_prompt_tokens": -1}, "a " * 200 + "b " * 54),
        ({"truncate_prompt_tokens": 999}, "a " * 200 + "b " * 54),
        ({"truncate_prompt_tokens": 12}, "a " * 10),
        ({"truncate_prompt_tokens": 12, "truncation_side": "left"}, "b " * 10),
        ({"truncate": "START"}, "a " * 154 + "b " * 100),
    ],
    ids=lambda value: str(value)[:40],
)
def test_each_way_to_ask_for_truncation_is_honoured_and_marked(minilm, fields, kept):
    texts, expected = ["a " * 200 + "b " * 100, "c"], embed(minilm, [kept, "c"])
    data = minilm.post("/v1/embeddings", input=texts, **fields).json()["data"]
    assert np.array_equal([each["embedding"] for each in data], expected)
    assert [each.get("truncated") for each in data] == [True, None]
    assert np.array_equal(minilm.post("/api/embed", input=texts, **fields).json()["embeddings"], expected)
    assert minilm.post("/embeddings", content=texts, **fields).json()[0]["truncated"]


def test_a_text_that_loses_its_start_keeps_the_model_s_prompt(tmp_path):
    with serving(write_retriever(tmp_path, "qwen3_embedding"), threads=1) as served:
        short = served.post("/v1/embeddings", input="b" * 9, prompt_name="query").json()
        fields = {"truncate_prompt_tokens": short["usage"]["prompt_tokens"], "truncation_side": "left"}
        cut = served.post("/v1/embeddings", input="a" * 9 + "b" * 9, prompt_name="query", **fields).json()
    assert cut["data"][0]["embedding"] == short["data"][0]["embedding"]


def test_a_refusal_names_the_field_and_the_setting_that_truncate(minilm):
    with pytest.raises(openai.BadRequestError, match=r"set truncate to true .* --truncate-inputs") as refusal:
        embed(minilm, "a " * 300)
    assert refusal.value.code == "context_length_exceeded"
    error = minilm.post("/v1/embeddings", input="a", truncate_prompt_tokens=2).json()["error"]
    assert error["param"] == "truncate_prompt_tokens"


def test_truncate_inputs_cuts_unless_the_request_says_not_to(tmp_path):
    folder, options = write_retriever(tmp_path, "qwen3_embedding"), {"ctx_size": 64, "threads": 1}
    with serving(folder, truncate_inputs=True, **options) as served:
        assert np.array_equal(expected := embed(served, "a" * 63), embed(served, "a" * 99))
        assert served.post("/v1/embeddings", input="a" * 99, truncate=False).status_code == 400
    with shoal.Engine(folder, truncate_inputs=True, **options) as engine:
        assert np.array_equal(engine.embed(["a" * 99]), expected)
        with pytest.raises(shoal.ShoalError, match="truncate_inputs=True"):
            engine.embed("a" * 99, truncate=False)


@pytest.mark.parametrize("case", ["bert", "xlm_roberta", "mpnet", "nomic_bert", "embedding_gemma"])
def test_ctx_size_raises_an_embedder_s_length_up_to_its_positions(tmp_path, case):
    folder = write_retriever(tmp_path, case)
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 16}')
    with shoal.Engine(folder, threads=1) as engine, pytest.raises(shoal.ShoalError, match="reads 16;"):
        engine.embed(TEXTS)
    with shoal.Engine(folder, ctx_size=100_000, threads=1) as engine:
        np.testing.assert_allclose(engine.embed(TEXTS), record(case)["embeddings"], atol=0.004)
        with pytest.raises(shoal.ShoalError, match=r"reads [\d,]{3,5};"):
            engine.embed("a b " * 9000)
