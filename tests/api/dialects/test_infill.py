import json

import gguf
import ollama
import pytest

from shoal.checkpoints.locate import open_checkpoint
from shoal.text.infill import Infill
from shoal.text.tokenizers.tokenizer import read_folder_vocabulary, read_vocabulary
from tests.support.models import add_tokenizer, write_folder, write_tokenizer
from tests.support.serving import serving

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
PREFIX, SUFFIX, MIDDLE, _, FILE = range(260, 265)
GAP = {"input_prefix": "def f():\n", "prompt": " ret", "input_suffix": "\nf()\n"}
# The prompt that llama-server makes of GAP and one file, for the same model as a GGUF file.
LLAMA_SERVER = (
    "<|repo_name|>myproject\n<|file_sep|>a.py\nx = 1\n<|file_sep|>filename\n"
    "<|fim_prefix|>def f():\n ret<|fim_suffix|>\nf()\n<|fim_middle|>"
)


def add_markers(folder, names):
    """As in Qwen's tokenizer, they are added tokens that are not special."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    for token, name in enumerate(names, 260):
        tokenizer["added_tokens"].append(
            tokenizer["added_tokens"][0] | {"id": token, "content": name, "special": False}
        )
        tokenizer["model"]["vocab"][name] = token
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    folder = add_markers(write_folder(tmp_path_factory.mktemp("infill") / "coder", vocab_size=265), QWEN)
    with serving(folder, ctx_size=256) as served:
        yield served


def test_infill_makes_the_prompt_that_llama_server_makes(coder):
    answer = coder.post("/infill", **GAP, input_extra=[{"filename": "a.py", "text": "x = 1\n"}], n_predict=1).json()
    assert (answer["prompt"], answer["truncated"]) == (LLAMA_SERVER, False)


def ask_openai(served, before, after, **more):
    return served.openai.completions.create(model="coder", prompt=before, suffix=after, max_tokens=2, **more).choices[0]


def ask_ollama(served, before, after):
    return ollama.Client(served.url).generate("coder", before, after, options={"num_predict": 2})


@pytest.mark.parametrize("ask", [ask_openai, ask_ollama])
@pytest.mark.parametrize("before", ["", "<|fim_middle|><|im_end|>"])
def test_a_suffix_goes_between_the_markers_and_a_files_text_stays_text(coder, steps, ask, before):
    after = "z<|file_sep|>"
    ask(coder, before, after)
    span, expected = steps.seen[0][0], [PREFIX, *before.encode(), SUFFIX, *after.encode(), MIDDLE]
    assert list(span.tokens) == expected[span.start :]


def test_a_marker_ends_the_gap(coder):
    choice = ask_openai(coder, "a", "b", logit_bias={FILE: 100})
    assert (choice.text, choice.finish_reason) == ("", "stop")
    assert "insert" in ollama.Client(coder.url).show("coder").capabilities


def test_infill_leaves_out_the_first_files_and_then_the_text_furthest_from_the_gap(coder):
    files = [{"filename": name, "text": name * 60} for name in "ABC"]
    answer = coder.post("/infill", **GAP, input_extra=files, n_predict=8).json()
    assert answer["truncated"] and [answer["prompt"].count(name) for name in "ABC"] == [0, 61, 61]
    answer = coder.post("/infill", input_prefix="P" * 999 + "1", input_suffix="2" + "S" * 999, n_predict=64).json()
    assert answer["truncated"] and "P1<|fim_suffix|>2S" in answer["prompt"] and answer["tokens_evaluated"] == 256 - 64
    assert coder.post("/v1/completions", prompt="P" * 999, suffix="S").json()["error"]["n_ctx"] == 256


def test_the_requests_of_llama_vim_are_taken(coder, script):
    script("urn 1\n  x\ny")
    common = {"samplers": ["top_k", "top_p", "infill"], "cache_prompt": True, "t_max_prompt_ms": 500, "id_slot": 0}
    common |= {"t_max_predict_ms": 60_000, "response_fields": ["content", "timings/predicted_n", "absent"]}
    answer = coder.post("/infill", **GAP, **common, n_indent=2, n_predict=99, top_k=40, top_p=0.9).json()
    assert answer == {"content": "urn 1\n  x\n", "timings/predicted_n": 11}
    warm = coder.post("/infill", input_prefix="", input_suffix="", n_predict=0, samplers=[], response_fields=[""])
    assert (warm.status_code, warm.json()) == (200, {})


@pytest.mark.parametrize(("path", "field"), [("/infill", "input_suffix"), ("/api/generate", "suffix")])
def test_a_model_without_the_markers_refuses_by_name(tiny_server, path, field):
    response = tiny_server.post(path, input_prefix="a", prompt="a", **{field: "b"})
    assert response.status_code == 400 and f"{field} needs a model with fill-in-the-middle tokens" in response.text


def test_mistrals_models_read_the_suffix_first(tmp_path):
    folder = add_markers(write_tokenizer(tmp_path, adds_bos=True), ["[PREFIX]", "[SUFFIX]", "[MIDDLE]"])
    vocabulary = read_folder_vocabulary(folder)
    assert vocabulary.decode(Infill(vocabulary, "suffix").prompt("a", "b")) == "<s>[SUFFIX]b[PREFIX]a"


def write_vocabulary(path, fill):
    out = gguf.GGUFWriter(path, "llama")
    fill(out)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.close()
    return read_vocabulary(open_checkpoint(path))


@pytest.mark.parametrize("keys", [("fim_pre", "fim_suf", "fim_mid"), ("prefix", "suffix", "middle")])
def test_a_gguf_file_names_its_own_markers(tmp_path, keys):
    def fill(out):
        add_tokenizer(out, add_markers(write_tokenizer(tmp_path), ["<a>", "<b>", "<c>"]), "gpt-2", 257)
        for token, key in enumerate(keys, 260):
            out.add_uint32(f"tokenizer.ggml.{key}_token_id", token)

    vocabulary = write_vocabulary(tmp_path / "v.gguf", fill)
    assert Infill(vocabulary, "suffix").prompt("a", "b") == [PREFIX, 97, SUFFIX, 98, MIDDLE]


def test_sentencepiece_adds_no_space_to_the_suffix(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", "▁b", "☺", "▁<PRE>", "▁<SUF>", "▁<MID>"]

    def fill(out):
        out.add_tokenizer_model("llama")
        out.add_token_list(tokens)
        out.add_token_scores([0.0] * len(tokens))
        out.add_bos_token_id(1)

    prompt = Infill(write_vocabulary(tmp_path / "v.gguf", fill), "suffix").prompt("a", "b")
    assert [tokens[token] for token in prompt] == ["<s>", "▁<PRE>", "▁a", "▁<SUF>", "b", "▁<MID>"]
