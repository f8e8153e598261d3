import pytest

import shoal
from shoal.text.constraints.matcher import GrammarCompiler
from tests.support.chats.grammars import SIZE


@pytest.fixture(scope="package")
def grammars(tiny):
    return GrammarCompiler(shoal.Tokenizer.load(tiny)._vocabulary, SIZE)
