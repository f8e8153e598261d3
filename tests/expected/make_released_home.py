"""Records what 2ccb9b2 left when it was killed: python -m tests.expected.make_released_home CHECKOUT_OF_2ccb9b2

Its server has two keys. Ann has a half-done sheet and a stored response. Bob has a half-done batch, one that has ended,
and a sheet that is still a draft. A Python job with every kind of sampling is half done too.
"""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.support.models import write_folder

FOLDER = Path(__file__).parent / "stored/released-home"

_KILLED_RUN = """
import json, math, os, signal
from concurrent.futures import Future
import shoal
from shoal.api.access import Access
from shoal.api.in_process import InProcessSender
from tests.support.batches import ended, listed, request_line, start
from tests.support.serving import serving, wait_until
from tests.support import sheets

sampling = shoal.Sampling(
    max_tokens=4, seed=-1, logit_bias={97: -math.inf, 98: 2}, repetition_penalty=2, repetition_window=3, stop="zz"
)
with shoal.Engine("tiny", kv_type="q8_0") as engine:
    engine.batch(["a", "b", "c"], "home/python.jsonl", sampling=sampling, limit=1)

send = InProcessSender.send
InProcessSender.send = lambda self, url, body: Future() if "late" in json.dumps(body) else send(self, url, body)
with serving("tiny", access=Access(named_keys={"ann": "ann-key", "bob": "bob-key"})) as served:
    served.http.headers["x-api-key"] = "ann-key"
    served.post("/v1/responses", input=[{"id": "msg_1", "role": "user", "content": "Ann's"}], max_output_tokens=2)
    sheet = sheets.upload(served, "n,text\\n1,early\\n2,late\\n3,\\n4,late too\\n", "ann.csv").json()["id"]
    sheets.start(served, sheet, {"template": "Rate {text}", "max_tokens": 3, "system": "Be brief"})
    wait_until(lambda: sheets.record(served, sheet)["progress"]["completed"] == 1)
    served.http.headers["x-api-key"] = served.openai.api_key = "bob-key"
    sheets.upload(served, "text\\na\\n", "draft.csv")
    served.openai.files.create(file=("unused.jsonl", b"{}"), purpose="batch")
    texts = "early", "late"
    rows = [request_line(text, messages=[{"role": "user", "content": text}], max_tokens=3) for text in texts]
    ended(served, start(served, rows[0], "{", name="ended.jsonl"))
    batch = start(served, *rows, name="half.jsonl")
    wait_until(lambda: listed(served, batch)["request_counts"]["completed"] == 1)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def main(release):
    release = Path(release).resolve()
    with tempfile.TemporaryDirectory() as name:
        home = Path(name, "home")
        home.mkdir()
        write_folder(Path(name, "tiny"))
        environment = os.environ | {"PYTHONPATH": f"{release / 'src'}{os.pathsep}{release}", "SHOAL_HOME": str(home)}
        assert (
            subprocess.run([sys.executable, "-c", _KILLED_RUN], cwd=name, env=environment).returncode == -signal.SIGKILL
        )
        shutil.rmtree(home / "kernels")
        for path in (
            path for path in home.rglob("*") if path.is_file() and not path.name.endswith((".lock", "-journal"))
        ):
            (copy := FOLDER / path.relative_to(home)).parent.mkdir(parents=True, exist_ok=True)
            if path.read_bytes().startswith(b"SQLite"):
                copy.with_name(f"{copy.name}.sql").write_text(dump(path))
            else:
                shutil.copy(path, copy)


def dump(path):
    with closing(sqlite3.connect(path)) as sql:
        pragmas = [
            f"PRAGMA {each} = {sql.execute(f'PRAGMA {each}').fetchone()[0]};"
            for each in ("application_id", "user_version")
        ]
        return "\n".join([*pragmas, *sql.iterdump(), ""])


if __name__ == "__main__":
    main(sys.argv[1])
