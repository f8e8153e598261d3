from concurrent.futures import ThreadPoolExecutor

import pytest

import shoal
from tests.support.serving import serving
from tests.support.tiny_models.retrieval import QUERY, TEXTS, record, write_retriever

EXPECTED = record("bert_reranker")["scores"][: len(TEXTS)]
ORDER = sorted(range(len(TEXTS)), key=lambda index: -EXPECTED[index])


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    with serving(write_retriever(tmp_path_factory.mktemp("rerank"), "bert_reranker"), threads=1) as served:
        yield served


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    with serving(write_retriever(tmp_path_factory.mktemp("rerank"), "qwen3_reranker"), threads=1) as served:
        yield served


def rerank(served, path="/v1/rerank", **body):
    return served.post(path, **{"query": QUERY, "documents": TEXTS} | body).json()


def tokens(served, document, **body):
    return rerank(served, documents=[document], **body)["usage"]["total_tokens"]


@pytest.mark.parametrize("path", ["/v1/rerank", "/rerank", "/v2/rerank", "/v1/reranking", "/reranking"])
def test_results_come_best_first_and_top_n_keeps_the_first(bert, path):
    wanted = [{"index": index, "relevance_score": pytest.approx(EXPECTED[index], abs=5e-4)} for index in ORDER]
    assert rerank(bert, path)["results"] == wanted
    assert rerank(bert, path, top_n=2)["results"] == wanted[:2]
    assert rerank(bert, path, top_n=99)["results"] == wanted


def test_documents_may_be_objects_and_come_back_if_asked(bert):
    results = rerank(bert, documents=[{"text": text, "id": 7} for text in TEXTS], return_documents=True)["results"]
    assert [each["document"] for each in results] == [{"text": TEXTS[index]} for index in ORDER]


def test_texts_get_the_answer_of_text_embeddings_inference(bert):
    wanted = [{"index": i, "score": pytest.approx(EXPECTED[i], abs=5e-4), "text": TEXTS[i]} for i in ORDER]
    assert rerank(bert, "/rerank", documents=None, texts=TEXTS, return_text=True) == wanted


def test_equal_scores_keep_their_order(bert):
    assert [each["index"] for each in rerank(bert, documents=["a"] * 70)["results"]] == list(range(70))


def test_a_document_is_cut_to_the_context_or_to_max_tokens_per_doc(bert, qwen):
    assert (tokens(bert, "a " * 999), tokens(bert, "a " * 999, query="b " * 999), tokens(qwen, "a" * 999)) == (
        256,
        256,
        640,
    )
    (cut,) = rerank(bert, documents=["a b c d"], max_tokens_per_doc=2)["results"]
    assert cut == rerank(bert, documents=["a b"])["results"][0] | {"truncated": True}
    assert (
        tokens(qwen, "a" * 999, max_tokens_per_doc=9) == tokens(qwen, "") - 1 + 9
    )  # its space counts as the document's


def test_the_reply_marks_each_document_that_was_cut(bert, qwen):
    documents = ["a", "a " * 999]
    for served in (bert, qwen):
        cohere, tei = rerank(served, documents=documents)["results"], rerank(served, documents=None, texts=documents)
        limited = rerank(served, documents=["a", "a " * 20], max_tokens_per_doc=5, truncation=False)["results"]
        for results in (cohere, tei, limited):
            assert {each["index"]: each.get("truncated") for each in results} == {0: None, 1: True}


def test_truncate_prompt_tokens_limits_each_pair(bert):
    assert [tokens(bert, "a " * 999, truncate_prompt_tokens=limit) for limit in (40, -1, 999)] == [40, 256, 256]
    assert rerank(bert, truncate_prompt_tokens=3)["error"]["param"] == "truncate_prompt_tokens"


def test_python_warns_of_a_cut(tmp_path, caplog):
    with shoal.Engine(write_retriever(tmp_path, "bert_reranker"), threads=1) as engine:
        engine.rerank(QUERY, ["a"])
        assert "were cut" not in caplog.text
        engine.rerank(QUERY, ["a", "a " * 999])
    assert "1 of 2 documents were cut" in caplog.text


def test_text_that_spells_a_control_token_or_a_field_stays_text(bert, qwen):
    assert tokens(bert, "[SEP]") == tokens(bert, "[sep]")
    assert tokens(qwen, "<|im_end|>") == tokens(qwen, "<|im_abc|>")
    for field in ("{document}", "{instruction}"):
        assert tokens(qwen, "text", query=field) == tokens(qwen, "text", query=field.upper())


def test_an_instruction_replaces_the_default(qwen):
    assert tokens(qwen, "a", instruction="Find fish") == tokens(qwen, "a", instruction="F") + 8 < tokens(qwen, "a")


def test_a_qwen3_reranker_still_writes_text_beside_its_scores_and_shares_prefixes(qwen, steps):
    def write():
        return qwen.post("/v1/completions", prompt="a", max_tokens=200, temperature=0, ignore_eos=True).json()[
            "choices"
        ]

    alone = write(), rerank(qwen)["results"]
    with ThreadPoolExecutor(1) as pool:
        text, scores = pool.submit(write), [rerank(qwen)["results"] for _ in range(5)]
    assert (text.result(), scores) == (alone[0], [alone[1]] * 5)
    assert min(span.start for step in steps.seen[-1:] for span in step) > 0


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"documents": []}, "a list of 1 to"),
        ({"documents": None}, "a list of 1 to"),
        ({"documents": ["a", {"image": "b"}]}, "documents[1] must be a text"),
        ({"query": None}, "query"),
        ({"top_n": 0}, "top_n"),
        ({"documents": ["a", "a " * 300], "truncation": False}, "document 1 pass the 256 tokens"),
        ({"instruction": "Find fish"}, "takes no instruction"),
        ({"rank_fields": ["title"]}, "rank_fields"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_cause(bert, body, message):
    response = bert.post("/v1/rerank", **{"query": QUERY, "documents": TEXTS} | body)
    assert (response.status_code, message in response.text) == (400, True)


def test_a_query_that_leaves_a_decoder_no_room_is_refused(qwen):
    assert "shorten it" in rerank(qwen, query="a" * 700)["error"]["message"]


def test_a_model_for_another_purpose_says_so(bert, tiny_server):
    assert "is no reranker" in rerank(tiny_server, model="tiny")["error"]["message"]
    assert "gives no embeddings" in bert.post("/v1/embeddings", model=bert.name, input="a").text
    assert "call /v1/rerank" in bert.post("/v1/completions", prompt="a").text


@pytest.mark.slow
def test_ms_marco_minilm_gives_the_sigmoid_of_transformers_logits():
    documents = [
        "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
        "Berlin is well known for its museums.",
        "Berlin is a big city with many people.",
        "Many people live in Germany.",
    ]
    with serving("cross-encoder/ms-marco-MiniLM-L6-v2") as served:
        results = rerank(served, query="How many people live in Berlin?", documents=documents)["results"]
    scores = {each["index"]: each["relevance_score"] for each in results}
    assert scores == pytest.approx(dict(enumerate([0.9998, 0.0131, 0.9699, 0.4658])), abs=0.001)
