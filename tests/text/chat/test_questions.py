import json

import pytest
import tokenizers

from shoal.text.chat.questions import Label, prompt_up_to_label, tokenise_labels
from shoal.text.tokenizers.vocabulary import TokenizerConfig, Vocabulary
from tests.support.chats.chat_formats import TEMPLATES, FormatBench

CHAT = [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": "Label:"}]
SPACED = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' * add_generation_prompt }}"


def tokenised(vocabulary, *labels):
    return tokenise_labels(vocabulary, prompt_up_to_label(vocabulary, CHAT), labels)


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        (TEMPLATES["hermes"], "assistant\n<think>\n\n</think>\n\n"),
        (TEMPLATES["glm"], "assistant\n<think></think>"),
        (TEMPLATES["glm"].replace("enable_thinking is false", "false"), "assistant\n<think></think>"),
        (TEMPLATES["harmony"], "<|start|>assistant<|channel|>final<|message|>"),
        (SPACED, "Well?\nassistant: "),
    ],
    ids=["switch", "opens", "always thinks", "channels", "space"],
)
def test_a_label_is_scored_in_an_answer_with_no_reasoning(template, ending):
    assert prompt_up_to_label(FormatBench(template).vocabulary, CHAT).text.endswith(ending + "Label:")


def test_quotes_merge_with_a_label_as_the_tokenizer_would_have_it():
    words = ["<unk>", "▁Label", ":", '▁"', "no", "t", '"', '".', '?"', '?",', '▁"-"', "▁"]
    model = {"type": "Unigram", "unk_id": 0, "vocab": [[word, -1.0] for word in words]}
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    described = {"version": "1.0", "added_tokens": [], "model": model, "pre_tokenizer": spaces, "decoder": spaces}
    config = TokenizerConfig(frozenset(), {}, {"default": SPACED})
    vocabulary = Vocabulary(tokenizers.Tokenizer.from_str(json.dumps(described)), config)
    labels = [Label([4], [6, 7]), Label([4, 5], [6, 7]), Label([4], [8, 9])]
    assert tokenised(vocabulary, "no", "not", "no?") == ([2, 3], labels)
    assert tokenised(vocabulary, "no", "-") == ([], [Label([2, 3, 4], [6, 7]), Label([2], [10])])


def test_a_label_that_spells_a_control_token_or_a_quote_is_text():
    start, labels = tokenised(FormatBench(TEMPLATES["hermes"]).vocabulary, "<|im_end|>", 'é"\n')
    assert [bytes([*start, *each.tokens, *each.ends]).decode() for each in labels] == [': "<|im_end|>"', ': "é\\"\\n"']
