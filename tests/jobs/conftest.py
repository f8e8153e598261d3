import signal

import pytest

from tests.support.commands import invoke


@pytest.fixture
def batch(tiny, tmp_path, monkeypatch):
    """Runs `shoal batch` in `tmp_path`, and gives its exit status. `batch.printed` has its output, spaces collapsed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr("shoal.cli.batch.tune_interpreter", lambda: None)

    def run(*arguments, model=tiny):
        result = invoke("batch", model, *arguments, env={"COLUMNS": "200"})
        run.printed = " ".join(result.output.split())
        return result.exit_code

    return run
