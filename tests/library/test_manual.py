import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tiny_models.retrieval import write_retriever

ROOT = Path(__file__).parents[2]
EXAMPLES = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL))
TYPES = """
from typing import Any, assert_type

class Table:
    def itertuples(self) -> None: ...

assert_type(engine.parse("a", Animal), Animal)
assert_type(engine.parse([{"role": "user", "content": "a"}], Animal), Animal)
assert_type(engine.parse(["a"], Animal), list[Animal | shoal.ShoalError])
assert_type(engine.choose("a", ["b", "c"]), shoal.Decision)
assert_type(engine.choose(["a"], ["b", "c"]), list[shoal.Decision])
assert_type(engine.batch(["a"], "out"), list[dict[str, Any]])
assert_type(engine.batch(Table(), "out"), Table)
"""


def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reranker, names = write_retriever(tmp_path, "bert_reranker"), {"__name__": __name__}
    exec(EXAMPLES.replace("cross-encoder/ms-marco-MiniLM-L6-v2", str(reranker)), names)
    assert names["decision"].choice in ("fish", "bird") and isinstance(names["animal"], names["Animal"])
    assert names["messages"][-1]["content"] in ("95 m", "490 m")
    assert names["labelled"]["error"].notna().tolist() == [False, False, True]


@pytest.mark.slow
def test_the_examples_are_typed(tmp_path):
    (sample := tmp_path / "sample.py").write_text(
        EXAMPLES.replace("import pandas", "import pandas  # type: ignore") + TYPES
    )
    command = [sys.executable, "-m", "mypy", "src", sample]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_importing_shoal_imports_nothing_slow_or_optional():
    script = "import sys, shoal; print(*{'fastapi', 'pandas', 'prompt_toolkit', 'pydantic'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "\n"
