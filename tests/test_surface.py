"""What programs may rely on. A line may be added to tests/expected/surface.txt, and none may ever leave it."""

import dataclasses
import inspect
import threading
from pathlib import Path

import typer

import shoal
from shoal.api.access import Access
from shoal.api.app import create_app
from shoal.cli import app
from shoal.engine.hosting.loading import LoadOptions
from shoal.engine.hosting.registry import Registry
from shoal.engine.requests.results import Logprob, Usage
from shoal.library.stream import Stream


def python_names():
    for kind in (*(getattr(shoal, name) for name in shoal.__all__), Stream, Usage, Logprob):
        yield f"class {kind.__name__}"
        if dataclasses.is_dataclass(kind):
            yield from (
                f"field {kind.__name__}.{each.name}" for each in dataclasses.fields(kind) if each.name[0] != "_"
            )
        for name, member in inspect.getmembers(kind, lambda each: inspect.isfunction(each) or inspect.ismethod(each)):
            if name[0] != "_" or (name == "__init__" and kind is shoal.Engine):
                for each in inspect.signature(member).parameters.values():
                    yield f"argument {kind.__name__}.{name}({each.replace(annotation=each.empty)})"


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"command {name}"
        yield from (f"flag {name} {flag}" for each in command.params for flag in (*each.opts, *each.secondary_opts))


def routes():
    paths = create_app(Registry([], LoadOptions()), Access(), threading.Event(), lambda: False).openapi()["paths"]
    return (f"route {method.upper()} {path}" for path, methods in paths.items() for method in methods)


def surface():
    return sorted({*python_names(), *flags(), *routes()})


def test_the_public_names_flags_and_routes_are_those_that_were_promised():
    assert surface() == (Path(__file__).parent / "expected/surface.txt").read_text().splitlines()


def test_the_routes_other_names_answer(tiny_server):
    for path in ("/", "/v1/health", "/models"):
        assert tiny_server.http.get(path).status_code == 200
    for path in ("/completions", "/chat/completions"):
        assert (
            tiny_server.post(path, prompt="a", messages=[{"role": "user", "content": "a"}], max_tokens=1).status_code
            == 200
        )
