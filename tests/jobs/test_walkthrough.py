"""Runs the commands in docs/batch.md, on tiny models."""

import csv
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import openpyxl
import pyarrow.parquet

from tests.support.platforms import needs_posix
from tests.support.tiny_models.families import write_bert

DOCS = Path(__file__).parents[2] / "docs"


@needs_posix
def test_the_manuals_commands_take_a_job_from_trial_to_export(batch, tiny, script):
    shutil.copytree(DOCS / "examples", "docs/examples")
    bert, blocks = write_bert(Path("bert")), re.findall(r"```sh\n(.*?)```", (DOCS / "batch.md").read_text(), re.DOTALL)
    for line in "".join(blocks).replace("\\\n", "").splitlines():
        if not line.startswith("shoal batch"):
            subprocess.run(["sh", "-c", line], check=True)
            continue
        _, _, model, *arguments = shlex.split(line, comments=True)
        script('{"sentiment": "positive", "stars": 5}')
        assert batch(*arguments, model=tiny if model == "$MODEL" else bert) == 3 * line.endswith("exits with 3"), line

    def sheet(name):
        header, *rows = openpyxl.load_workbook(name).active.values
        return [dict(zip(header, row, strict=True)) for row in rows]

    teams = sheet("teams.xlsx")
    assert len(teams) == 10 and len(sheet("teams.old-1.xlsx")) == 4 and teams[4]["message"].startswith("The app will")
    assert all(row["output"] in ("billing", "technical", "delivery") and 0.33 < row["confidence"] <= 1 for row in teams)
    replies = list(csv.DictReader(Path("replies.csv").read_text().splitlines()))
    assert len(replies) == 10 and all(row["output"].endswith("5}") and "cut_off" not in row for row in replies)
    assert [row["stars"] for row in sheet("labelled.xlsx")] == [5] * 4
    assert [len(vector) for vector in pyarrow.parquet.read_table("vectors.parquet")["output"].to_pylist()] == [48] * 10
