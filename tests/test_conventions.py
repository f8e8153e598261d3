"""Rules for the source that no linter checks."""

import ast
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import shoal
from shoal._errors import spell_settings
from shoal.options import COMMAND_FLAGS, SERVER_FLAGS

SOURCE = Path(shoal.__file__).parent


@pytest.fixture(scope="module")
def nodes():
    trees = {path.relative_to(SOURCE).as_posix(): ast.parse(path.read_bytes()) for path in SOURCE.rglob("*.py")}
    return [(path, node) for path, tree in trees.items() for node in ast.walk(tree)]


def texts(nodes):
    return [(path, node.value) for path, node in nodes if isinstance(node, ast.Constant) and type(node.value) is str]


def test_no_two_classes_share_a_name(nodes):
    counts = Counter(node.name for _, node in nodes if isinstance(node, ast.ClassDef))
    assert len(counts) > 300 and [name for name, count in counts.items() if count > 1] == []


def test_only_the_command_line_spells_flags(nodes):
    spelt = {
        path
        for path, text in texts(nodes)
        for word in re.findall(r"(?<![\w-])--([a-z][a-z-]+)", text)
        if COMMAND_FLAGS(word.replace("-", "_"), None) and not path.startswith("cli/")
    }
    # The flags' own help, the examples of how they are spelt, and a command to paste.
    assert spelt == {"options/__init__.py", "_errors.py", "cluster/control/start.py"}


def test_each_setting_that_a_message_gives_a_value_exists(nodes):
    mentions = {each for _, text in texts(nodes) for each in re.findall(r"`\w+='[\w.:-]+'`", text)}
    assert len(mentions) > 2 and all(spell_settings(each, COMMAND_FLAGS).startswith("--") for each in mentions)


def test_each_interface_spells_a_setting_its_own_way():
    text = "raise `ctx_size` or `max_tokens`, use `backend='cpu'`, `drafts=False` or `adapters`, or run `shoal pull`"
    assert spell_settings(text, COMMAND_FLAGS) == (
        "raise --ctx-size or --max-tokens, use --backend cpu, --no-drafts or --lora, or run `shoal pull`"
    )
    assert spell_settings(text, SERVER_FLAGS).startswith("raise --ctx-size or `max_tokens`")  # a request's own field


def test_each_interface_imports_only_what_it_needs(tiny, tmp_path):
    script = f"""
import sys
def imported(*names):
    print(*sorted(set(names) & sys.modules.keys()), end=";")

import shoal
imported("numpy", "pydantic")
from shoal.cli import build_app
build_app([])
imported("numpy", "pydantic")
with shoal.Engine({str(tiny)!r}) as engine:
    assert engine.batch(["a"], "out.csv", sampling=shoal.Sampling(max_tokens=1), progress=False)[0]["error"] is None
build_app(["batch"])
imported("fastapi", "starlette", "uvicorn", "pandas", "prompt_toolkit", "numpy")
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, cwd=tmp_path) == ";;numpy;"
