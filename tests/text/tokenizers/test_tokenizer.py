import json
from pathlib import Path

import gguf
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shoal
from shoal.text.chat.conversation import Conversation
from shoal.text.constraints.grammar import Constraint, GrammarCompiler
from shoal.text.tokenizers.detokenizer import Detokenizer
from tests.support.expected import FAMILIES_IN_LLAMA_CPP, SMOLLM2, TINY
from tests.support.families import write_vocabulary
from tests.support.models import write_folder

LLAMA_CPP = json.loads((Path(__file__).parent / "llama_cpp/cases.json").read_bytes())


def trimmed_tokenizer(folder, name):
    """One of llama.cpp's test vocabularies, with only the tokens that its cases could use, renumbered."""
    recorded = LLAMA_CPP["vocabularies"][name]
    writer = gguf.GGUFWriter(folder / "vocabulary.gguf", recorded["architecture"])
    for key, value in recorded["metadata"].items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return shoal.Tokenizer.load(folder / "vocabulary.gguf")


@pytest.fixture(scope="module")
def vocabulary(tiny):
    return shoal.Tokenizer.load(tiny)._vocabulary


@pytest.mark.parametrize("source", ["smol", "smol_gguf"])
def test_texts_tokenise_as_in_transformers(source, request):
    tokenizer = shoal.Tokenizer.load(request.getfixturevalue(source))
    for text, tokens in SMOLLM2["texts"]:
        assert tokenizer.encode(text) == tokens
        assert tokenizer.decode(tokens) == text


@pytest.mark.parametrize("name", LLAMA_CPP["vocabularies"])
def test_llama_cpps_cases_tokenise_exactly(tmp_path, name):
    tokenizer, recorded = trimmed_tokenizer(tmp_path, name), LLAMA_CPP["vocabularies"][name]
    for text, expected in zip(LLAMA_CPP["texts"], recorded["expected"], strict=True):
        tokens = tokenizer.encode(text, add_special=False)
        assert [recorded["original_ids"][token] for token in tokens] == expected
        assert tokenizer.decode(tokens) == text


@pytest.mark.parametrize("pre", FAMILIES_IN_LLAMA_CPP["pre-tokenizers"])
def test_each_pre_tokenizer_splits_as_llama_cpp_does(smol, tmp_path, pre):
    tokenizer = shoal.Tokenizer.load(write_vocabulary(tmp_path / "vocabulary.gguf", smol, pre))
    expected = FAMILIES_IN_LLAMA_CPP["pre-tokenizers"][pre]
    assert tokenizer.encode(FAMILIES_IN_LLAMA_CPP["text"], add_special=False) == expected


def test_sentencepiece_spaces_go_only_from_the_start_of_a_reply_and_never_into_a_grammar(tmp_path):
    vocabulary = trimmed_tokenizer(tmp_path, "llama-spm")._vocabulary
    bos, word = vocabulary.encode("Hello")
    assert (bos, Detokenizer(vocabulary).add(word)) == (1, " Hello")
    assert Detokenizer(vocabulary, starts_text=True).add(word) == "Hello"
    mask = GrammarCompiler(vocabulary, vocabulary.size).compile(Constraint.from_regex("Hello", "regex")).masks([])[0]
    allowed = {vocabulary.piece(token) for token in range(vocabulary.size) if mask[token // 8] >> token % 8 & 1}
    assert b"Hello" in allowed and all(b"Hello".startswith(piece) for piece in allowed)


def test_a_template_that_writes_bos_gets_one_bos(tmp_path):
    case = TINY["bos"]
    tokenizer = shoal.Tokenizer.load(write_folder(tmp_path, template=case["template"], adds_bos=True))
    tokens = Conversation(case["messages"]).prompt(tokenizer._vocabulary).tokens(tokenizer._vocabulary)
    assert (tokens, tokens.count(258)) == (case["tokens"], 1)
    assert (tokenizer.encode("a"), tokenizer.encode("a", add_special=False)) == ([258, 97], [97])


@pytest.mark.parametrize(
    "template", ["{{ ''.__class__.__mro__[1].__subclasses__() }}", "{{ raise_exception('no') }}", "{%"]
)
def test_a_template_that_fails_or_leaves_the_sandbox_is_a_request_error(tmp_path, template):
    vocabulary = shoal.Tokenizer.load(write_folder(tmp_path, template=template))._vocabulary
    with pytest.raises(shoal.ShoalError, match="chat template"):
        Conversation([{"role": "user", "content": "a"}]).prompt(vocabulary)


@given(text=st.text("ab é🙂", max_size=30), stops=st.lists(st.text("ab é🙂", min_size=1, max_size=4), max_size=3))
def test_streamed_text_is_whole_characters_up_to_the_first_stop(vocabulary, text, stops):
    detokenizer, streamed = Detokenizer(vocabulary, stops), ""
    for byte in text.encode():
        streamed += detokenizer.add(byte)
        if detokenizer.matched:
            break
    seen = next((text[:end] for end in range(len(text) + 1) if any(stop in text[:end] for stop in stops)), text)
    expected = seen[: min((seen.index(stop) for stop in stops if stop in seen), default=len(seen))]
    assert streamed + detokenizer.finish() == expected


def test_a_character_cut_in_two_by_the_limit_is_dropped(vocabulary):
    detokenizer = Detokenizer(vocabulary)
    assert "".join(map(detokenizer.add, "a🙂".encode()[:-1])) + detokenizer.finish() == "a"
