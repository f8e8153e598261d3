import json
import unicodedata
from pathlib import Path

import gguf
import pytest
from gguf import TokenType

import shoal
from shoal.checkpoints.locate import open_checkpoint
from shoal.text.chat.conversation import Conversation
from shoal.text.constraints.constraint import Constraint
from shoal.text.constraints.matcher import GrammarCompiler
from shoal.text.tokenizers.detokenizer import Detokenizer
from shoal.text.tokenizers.tokenizer import read_vocabulary
from tests.support.models import write_gguf
from tests.support.tiny_models.ollama_store import rewritten

LLAMA_CPP = json.loads((Path(__file__).parent / "llama_cpp/cases.json").read_bytes())
RELABELLED = json.loads((Path(__file__).parent / "llama_cpp/relabelled.json").read_bytes())
RECORDED = LLAMA_CPP["vocabularies"]


def trimmed_tokenizer(folder, recorded, changes=None):
    """One of llama.cpp's test vocabularies, with only the tokens that its cases could use, renumbered."""
    writer = gguf.GGUFWriter(folder / "vocabulary.gguf", recorded["architecture"])
    changes = {f"tokenizer.ggml.{key}": value for key, value in (changes or {}).items()}
    for key, value in (recorded["metadata"] | changes).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return shoal.Tokenizer.load(folder / "vocabulary.gguf")


def check_cases(tokenizer, recorded, expected_tokens):
    for text, expected in zip(LLAMA_CPP["texts"] + recorded["more_texts"], expected_tokens, strict=True):
        tokens = tokenizer.encode(text, add_special=False)
        assert [recorded["original_ids"][token] for token in tokens] == expected
        assert tokenizer.decode(tokens) == text


@pytest.mark.parametrize("name", RECORDED)
def test_llama_cpps_cases_tokenise_exactly(tmp_path, name):
    # llama.cpp leaves out the NFC step of Qwen's own tokenizer.
    tokenizer = trimmed_tokenizer(tmp_path, RECORDED[name], {"normalizer.nfc": False})
    check_cases(tokenizer, RECORDED[name], RECORDED[name]["expected"])


@pytest.mark.parametrize("pre", RELABELLED["expected"])
def test_a_pre_tokenizer_with_no_recorded_cases_splits_as_its_reference_does(tmp_path, pre):
    tokenizer = trimmed_tokenizer(tmp_path, RELABELLED, {"pre": pre, "normalizer.nfc": False})
    check_cases(tokenizer, RELABELLED, RELABELLED["expected"][pre])


def test_qwen_composes_accents_as_its_own_tokenizer_does(tmp_path):
    tokenizer = trimmed_tokenizer(tmp_path, RECORDED["qwen35"])
    assert tokenizer.decode(tokenizer.encode(unicodedata.normalize("NFD", "résumé"))) == "résumé"


@pytest.mark.parametrize(
    ("recorded", "changes", "adds"),
    [
        (RELABELLED, {"pre": "lfm2"}, True),
        (RELABELLED, {"pre": "pixtral"}, True),
        (RELABELLED, {"pre": "pixtral", "add_bos_token": False}, False),
        (RELABELLED, {"pre": "glm4"}, False),
        (RELABELLED, {"pre": "deepseek-v3", "add_bos_token": True}, True),
        (RECORDED["qwen35"], {}, False),
        (RECORDED["gemma-4"], {"add_bos_token": False}, True),
    ],
)
def test_bos_follows_the_file_and_then_the_tokenizers_kind(tmp_path, recorded, changes, adds):
    bos = recorded["metadata"]["tokenizer.ggml.bos_token_id"]
    assert trimmed_tokenizer(tmp_path, recorded, changes).encode("") == [bos] * adds


@pytest.mark.parametrize("kind", [TokenType.CONTROL, TokenType.NORMAL])
@pytest.mark.parametrize(
    ("pre", "ends", "others"),
    [
        ("gpt-4o", ["<|return|>", "<|call|>"], ["<|end|>"]),
        ("gpt-4o", ["<|end|>"], ["<|user|>"]),
        ("qwen35", ["<|im_end|>", "<|endoftext|>"], ["</s>"]),
        ("glm4", ["<|user|>", "<|observation|>"], ["<|assistant|>"]),
        ("kimi-k2", ["<|im_end|>", "[EOS]"], ["<|im_middle|>"]),
        ("deepseek-v3", ["<\uff5cend▁of▁sentence\uff5c>"], []),
    ],
)
def test_end_of_turn_tokens_are_known_by_name_however_the_file_marks_them(tmp_path, pre, ends, others, kind):
    tokens, kinds = (RELABELLED["metadata"][f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    changes = {"pre": pre, "tokens": tokens + ends + others, "token_type": kinds + [int(kind)] * len(ends + others)}
    vocabulary = trimmed_tokenizer(tmp_path, RELABELLED, changes)._vocabulary
    expected = list(range(len(tokens), len(tokens) + len(ends)))
    assert sorted(token for token in vocabulary.end_tokens if token >= len(tokens)) == expected
    assert vocabulary.encode("".join(ends), add_special=False) == expected


def test_gemma_4_has_three_end_tokens_and_suppresses_what_its_file_lists(tmp_path):
    vocabulary = trimmed_tokenizer(tmp_path, RECORDED["gemma-4"], {"suppress_tokens": [4, 5]})._vocabulary
    assert set(map(vocabulary.piece, vocabulary.end_tokens)) == {b"<eos>", b"<turn|>", b"<|tool_response>"}
    assert vocabulary.config.suppressed == {4, 5}


@pytest.mark.parametrize(
    ("key", "value"),
    [("pre", "superbpe"), ("model", "rwkv"), ("normalizer.lowercase", True), ("metaspace.prepend_scheme", "first")],
)
def test_a_tokenizer_that_would_split_differently_is_refused_by_name(tmp_path, key, value):
    with pytest.raises(shoal.ShoalError, match=repr(value)):
        trimmed_tokenizer(tmp_path, RELABELLED, {key: value})


@pytest.mark.parametrize("name", ["gemma-4", "qwen35", *RELABELLED["expected"]])
def test_a_grammar_accepts_a_texts_tokens_and_no_id_that_only_pads_the_embedding(tmp_path, name):
    recorded, changes = (RECORDED[name], {}) if name in RECORDED else (RELABELLED, {"pre": name})
    vocabulary = trimmed_tokenizer(tmp_path, recorded, changes)._vocabulary
    matcher = GrammarCompiler(vocabulary, vocabulary.size + 64).compile(Constraint.from_regex("Hello .{2}!", "regex"))
    for token in vocabulary.encode("Hello 我🦙!", add_special=False):
        allowed = int.from_bytes(matcher.compute_mask(), "little")
        assert allowed >> token & 1 and not allowed >> vocabulary.size
        matcher.accept(token)
    assert matcher.complete


def test_sentencepiece_spaces_go_only_from_the_start_of_a_reply_and_never_into_a_grammar(tmp_path):
    vocabulary = trimmed_tokenizer(tmp_path, RECORDED["llama-spm"])._vocabulary
    bos, word = vocabulary.encode("Hello")
    assert (bos, Detokenizer(vocabulary).add(word)) == (1, " Hello")
    assert Detokenizer(vocabulary, starts_text=True).add(word) == "Hello"
    mask = GrammarCompiler(vocabulary, vocabulary.size).compile(Constraint.from_regex("Hello", "regex")).compute_mask()
    allowed = {vocabulary.piece(token) for token in range(vocabulary.size) if mask[token // 8] >> token % 8 & 1}
    assert b"Hello" in allowed and all(b"Hello".startswith(piece) for piece in allowed)


@pytest.mark.parametrize("template", ["{{ messages[0].content }}", "{{ bos_token }}{{ messages[0].content }}"])
def test_a_chat_has_exactly_one_bos_if_the_file_adds_it(tiny, tmp_path, template):
    keys = {"tokenizer.chat_template": template, "tokenizer.ggml.bos_token_id": 258}
    keys |= {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.add_eos_token": True}
    path = rewritten(write_gguf(tmp_path / "m.gguf", tiny), tmp_path / "tuned.gguf", keys=keys)
    vocabulary = read_vocabulary(open_checkpoint(path))
    assert Conversation([{"role": "user", "content": "a"}]).prompt(vocabulary).tokens(vocabulary) == [258, 97]
