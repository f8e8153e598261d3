"""Records a job that the release left half done: python -m tests.expected.make_released_job CHECKOUT_OF_44874a4

The release runs on the tiny model, and is killed as it goes to store its second group of results.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.expected.make_released_home import dump
from tests.support.models import write_folder

FOLDER = Path(__file__).parent / "stored/released-job"
FLAGS = "--template", "Rate {review}", "--system", "Be brief", "--max-tokens", "6", "--backend", "cpu"

_KILLED_RUN = """
import os, signal
from shoal.cli import app
from shoal.jobs import runner, store

def finish(self, *arguments, finish=store.Store.finish):
    if self.counts().completed >= 2:
        os.kill(os.getpid(), signal.SIGKILL)
    finish(self, *arguments)

runner._LARGEST_GROUP, store.Store.finish = 3, finish
app()
"""


def main(release):
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        (work / "in.csv").write_text("n;Review\n1;café\n2;\n" + "".join(f"{n};row {n}\n" for n in range(3, 9)), "utf-8")
        command = sys.executable, "-c", _KILLED_RUN, "batch", write_folder(work / "tiny"), "in.csv", "-o", "out.jsonl"
        environment = os.environ | {"PYTHONPATH": str(Path(release).resolve() / "src"), "SHOAL_HOME": name}
        assert (
            subprocess.run([*command, *FLAGS, "--parallel", "1"], cwd=work, env=environment).returncode
            == -signal.SIGKILL
        )
        FOLDER.mkdir(exist_ok=True)
        for file in ("in.csv", "out.jsonl"):
            shutil.copy(work / file, FOLDER)
        (FOLDER / "job.sql").write_text(dump(work / "out.jsonl.job"))


if __name__ == "__main__":
    main(sys.argv[1])
