"""The caches of kernels and of OpenVINO's graphs must be named by everything that shapes what they hold."""

import ast
import shutil
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

import shoal
from shoal.jit import source_digest as digests
from shoal.jit.compiler import Compiler
from shoal.jit.target import host_targets

PACKAGE = Path(shoal.__file__).parent


@cache
def imports_of(path):
    """The files of Shoal and the names of the libraries that a file imports."""
    names = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    stems = [PACKAGE.parent.joinpath(*name.split(".")) for name in names if name.startswith("shoal.")]
    files = {file for stem in stems for file in (stem.with_suffix(".py"), stem / "__init__.py") if file.is_file()}
    return files, {name.partition(".")[0] for name in names} - {"shoal", *sys.stdlib_module_names}


def dependencies(roots):
    """All files and libraries that some files import, directly or not."""
    files, libraries, waiting = set(), set(), set(roots)
    while waiting:
        files.add(path := waiting.pop())
        # These only place the caches, draw progress bars and fetch files.
        if path.name != "_progress.py" and path.parent not in (PACKAGE / "_host", PACKAGE / "checkpoints/remote"):
            more_files, more_libraries = imports_of(path)
            waiting |= more_files - files
            libraries |= more_libraries
    return files, libraries


@pytest.fixture(params=["kernels", "graphs"])
def code_cache(request):
    """A function that gives a cache's name, and the files that generate its contents."""
    if request.param == "kernels":
        simd = PACKAGE / "jit/simd.py"  # every kernel takes a `Simd`
        roots = [path for path in PACKAGE.rglob("*.py") if simd in imports_of(path)[0]]
        assert {path.parent.name for path in roots} >= {"kernels", "cpu", "sampling"}
        return lambda: Compiler(host_targets()[0])._folder, roots
    if not find_spec("openvino"):
        pytest.skip("needs the openvino extra")
    from shoal.backends.openvino.graph_cache import Device, _cache_key

    roots = [PACKAGE / name for name in ("backends/openvino/graph.py", "models/forward.py", "models/build.py")]
    return lambda: _cache_key("a model", Device("CPU", 1)), roots


@pytest.fixture
def package_copy(code_cache, tmp_path, monkeypatch):
    """Digests are of this copy of the files that the cache depends on, which a test may edit."""
    copy = tmp_path / "shoal"
    for path in dependencies(code_cache[1])[0]:
        (copy / path.parent.relative_to(PACKAGE)).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy / path.relative_to(PACKAGE))
    monkeypatch.setattr(digests, "_PACKAGE", copy / digests._PACKAGE.relative_to(PACKAGE))
    yield copy
    digests.source_digest.cache_clear()


def afresh(name):
    digests.source_digest.cache_clear()
    return name()


def test_an_edit_to_any_file_that_generated_code_depends_on_renames_the_cache(code_cache, package_copy):
    name, roots = code_cache
    before = afresh(name)
    assert afresh(name) == before
    for path in dependencies(roots)[0]:
        (package_copy / path.relative_to(PACKAGE)).write_bytes(path.read_bytes() + b"\n")
        after = afresh(name)
        assert after != before, path
        before = after


def test_a_new_version_of_a_library_that_generated_code_uses_renames_the_cache(code_cache, monkeypatch, request):
    name, roots = code_cache
    request.addfinalizer(digests.source_digest.cache_clear)
    before, installed = afresh(name), digests.version
    for library in dependencies(roots)[1]:
        monkeypatch.setattr(digests, "version", lambda each, new=library: "0" if each == new else installed(each))
        assert afresh(name) != before, library
