import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shoal
from shoal.checkpoints.locate import open_checkpoint
from shoal.text.chat.conversation import Conversation
from shoal.text.tokenizers.detokenizer import Detokenizer
from shoal.text.tokenizers.tokenizer import read_vocabulary
from tests.support.expected import FAMILIES_IN_LLAMA_CPP, SMOLLM2, TINY
from tests.support.models import END, write_folder


@pytest.fixture(scope="module")
def vocabulary(tiny):
    return shoal.Tokenizer.load(tiny)._vocabulary


@pytest.fixture(scope="module")
def smol_checkpoint(smol_gguf):
    return open_checkpoint(smol_gguf)


@pytest.mark.parametrize("source", ["smol", "smol_gguf"])
def test_texts_tokenise_as_in_transformers(source, request):
    tokenizer = shoal.Tokenizer.load(request.getfixturevalue(source))
    for text, tokens in SMOLLM2["texts"]:
        assert tokenizer.encode(text) == tokens
        assert tokenizer.decode(tokens) == text


@pytest.mark.parametrize("pre", FAMILIES_IN_LLAMA_CPP["pre-tokenizers"])
def test_each_pre_tokenizer_splits_as_llama_cpp_does(smol_checkpoint, pre):
    metadata = {**smol_checkpoint.metadata, "tokenizer.ggml.pre": pre}
    tokenizer = shoal.Tokenizer(read_vocabulary(replace(smol_checkpoint, metadata=metadata)))
    expected = FAMILIES_IN_LLAMA_CPP["pre-tokenizers"][pre]
    assert tokenizer.encode(FAMILIES_IN_LLAMA_CPP["text"], add_special=False) == expected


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


def test_a_multimodal_folder_has_its_end_token_in_text_config_and_its_template_in_a_file(tmp_path):
    write_folder(tmp_path, eos_token_id=None, text_config={"eos_token_id": 258})
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    vocabulary = shoal.Tokenizer.load(tmp_path)._vocabulary
    assert vocabulary.end_tokens == {END, 258}
    assert Conversation([{"role": "user", "content": "a"}]).prompt(vocabulary).tokens(vocabulary) == [258, 97]
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [256, 10]}')
    assert shoal.Tokenizer.load(tmp_path)._vocabulary.end_tokens == {END, 256, 10}


def test_suppressed_tokens_are_never_generated_and_ids_past_the_vocabulary_are_empty(tmp_path):
    write_folder(tmp_path, vocab_size=288)
    suppressed = [token for token in range(300) if token not in (97, 280)]
    (tmp_path / "generation_config.json").write_text(json.dumps({"suppress_tokens": suppressed}))
    with shoal.Engine(tmp_path, threads=1) as engine:
        (result,) = engine.generate("a", shoal.Sampling(max_tokens=40, temperature=2, seed=0))
    assert set(result.tokens) == {97, 280}
    assert result.text == "a" * result.tokens.count(97)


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
