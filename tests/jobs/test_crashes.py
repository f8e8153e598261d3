import json
from concurrent.futures import Future
from contextlib import closing

from shoal.jobs.formats.reading import Reading
from shoal.jobs.formats.records import read_requests
from shoal.jobs.run import send_rows
from shoal.jobs.store import JobStore, RowResult


class Killed(BaseException):
    """Has the job's file as a killed process would have left it."""


def sender(path, kills):
    def send(row):
        if kills(json.loads(row.body)["prompt"]):
            raise Killed(path.read_bytes())
        future = Future()
        future.set_result(RowResult(row.line, row.source, 200, {}))
        return future

    return send


def new_job(folder, rows):
    lines = [json.dumps({"url": "/v1/completions", "custom_id": str(n), "body": {"prompt": n}}) for n in range(rows)]
    (folder / "in.jsonl").write_text("\n".join(lines))
    with closing(JobStore(folder / "job")) as store:
        store.reset(read_requests(folder / "in.jsonl", Reading(encoding="utf-8")), {"seed": 0})
    return folder / "job"


def failed_lines(path, kills):
    """Runs the job. None if it is killed."""
    try:
        with closing(JobStore(path)) as store:
            for group in send_rows(store, sender(path, kills), lambda: 8):
                store.save_results(group)
            assert not list(store.pending())
            return {each.line: each.body["error"]["message"] for each in store.results() if each.status != 200}
    except Killed as killed:
        path.write_bytes(*killed.args)


def test_a_row_that_keeps_killing_the_process_fails_alone(tmp_path):
    path = new_job(tmp_path, 20)
    runs = [failed_lines(path, lambda prompt: prompt == 5) for _ in range(4)]
    assert runs[:3] == [None] * 3 and list(runs[3]) == [6] and "ran alone" in runs[3][6]


def test_kills_that_are_no_rows_fault_fail_none(tmp_path):
    path = new_job(tmp_path, 20)
    for victim in (0, 0, 3, 4, 5, 7, 12):
        assert failed_lines(path, lambda prompt, victim=victim: prompt == victim) is None
    assert failed_lines(path, lambda _: False) == {}
