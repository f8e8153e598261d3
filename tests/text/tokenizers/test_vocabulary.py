import random

import pytest

from shoal import Tokenizer
from shoal._errors import ContextError
from shoal.text.tokenizers import vocabulary
from shoal.text.tokenizers.vocabulary import first_tokens, last_tokens, tokens_within

PIECES = ["word ", " " * 300, "\n\n", "1234", "é🐟", "<|im_end|>", "-" * 200, "unbelievable"]


@pytest.fixture(scope="module")
def tokenizer(smol):
    return Tokenizer.load(smol)


def test_a_text_that_fits_gets_all_its_tokens_and_a_cut_one_gets_its_own(tokenizer, monkeypatch):
    monkeypatch.setattr(vocabulary, "_WHOLE_CHARACTERS", 1)
    rng, encode = random.Random(0), tokenizer.encode
    for _ in range(10):
        text = "".join(rng.choices(PIECES, [rng.random() ** 4 for _ in PIECES], k=3000))
        whole, count = encode(text), rng.randint(1, 500)
        assert tokens_within(encode, text, len(whole)) == whole
        assert first_tokens(encode, text, count)[:count] == whole[:count]
        assert last_tokens(encode, text, count)[-count:] == whole[-count:]


def test_only_the_start_of_a_huge_text_is_tokenised(tokenizer):
    lengths = []
    with pytest.raises(ContextError, match="about") as caught:
        tokens_within(lambda text: lengths.append(len(text)) or tokenizer.encode(text), " word" * 4_000_000, 8192)
    assert sum(lengths) < 300_000 and caught.value.prompt_tokens == pytest.approx(4_000_000, rel=0.001)
