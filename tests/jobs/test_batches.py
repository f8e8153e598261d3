import json
import subprocess

import openai
import pytest

from shoal.api import batches
from tests.support.serving import serving, wait_until


@pytest.fixture(autouse=True)
def _empty_home(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_HOME", str(tmp_path))


def body(number):
    messages = [{"role": "user", "content": f"row {number}"}]
    return {"model": "gpt-4o-mini", "messages": messages, "max_tokens": 20, "ignore_eos": True, "seed": number}


def create(client, ids, *more):
    rows = [
        json.dumps({"custom_id": f"r{n}", "method": "POST", "url": "/v1/chat/completions", "body": body(n)})
        for n in ids
    ]
    file = client.files.create(file=("in.jsonl", "\n".join([*rows, *more]).encode()), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h")


def wait_for_status(client, batch, status):
    wait_until(lambda: client.batches.retrieve(batch.id).status == status, pause=0.05)
    return client.batches.retrieve(batch.id)


def content(client, id):
    return [json.loads(line) for line in client.files.content(id).text.splitlines()]


def start_half_done_batch(served, steps, ids, *more):
    """A batch with some rows done, on a model that takes no step until the test allows it."""
    steps.hold()
    batch = create(served.openai, ids, *more)
    steps.permits.release(50)
    wait_until(lambda: served.openai.batches.retrieve(batch.id).request_counts.completed, pause=0.05)
    return batch


def test_the_openai_client_runs_a_batch_from_upload_to_results_across_a_restart(tiny, steps):
    with serving(tiny, parallel=2, drafts=False) as served:
        batch = start_half_done_batch(served, steps, range(30), "{oops")
        assert served.openai.files.delete(batch.input_file_id).deleted
        served.server.stop()
        wait_until(lambda: served.registry._entries["tiny"].users == 0)
        steps.resume()
    with serving(tiny, max_queue=0) as served:
        client = served.openai
        batch = wait_for_status(client, batch, "completed")
        assert batch.request_counts.model_dump() == {"total": 31, "completed": 30, "failed": 1}
        results = content(client, batch.output_file_id)
        assert [each["custom_id"] for each in results] == [f"r{n}" for n in range(30)]
        for number, result in enumerate(results):
            alone = served.post("/v1/chat/completions", **body(number)).json()
            assert result["response"]["body"]["choices"] == alone["choices"]
        assert content(client, batch.error_file_id)[0]["error"]["line"] == 31
        assert [each.id for each in client.files.list(limit=1)] == [batch.error_file_id, batch.output_file_id]
        assert not client.files.list(purpose="batch").data
        with pytest.raises(openai.BadRequestError, match="already completed"):
            client.batches.cancel(batch.id)


def test_a_chat_goes_before_a_jobs_rows_and_a_cancelled_job_keeps_what_it_has(tiny, steps):
    with serving(tiny, parallel=2, max_queue=0, drafts=False) as served:
        batch = start_half_done_batch(served, steps, range(500))
        with served.http.stream(
            "POST", "/completion", json={"prompt": [5, 6, 7], "n_predict": 1, "stream": True}
        ) as chat:
            steps.permits.release(3)
            assert '"stop":true' in chat.read().decode()
        assert served.openai.batches.cancel(batch.id).status == "cancelling"
        batch = wait_for_status(served.openai, batch, "cancelled")
        steps.resume()
        assert 0 < len(content(served.openai, batch.output_file_id)) == batch.request_counts.completed < 10
        wait_until(lambda: not (served.stats.running or served.stats.waiting))


def test_bad_uploads_and_batches_are_named(tiny, monkeypatch):
    with serving(tiny) as served:
        client = served.openai
        assert client.batches.list().data == []
        failed = create(client, [1, 2, 1])
        assert failed.status == "failed" and "lines 1 and 3" in failed.errors.data[0].message
        other = json.dumps({"custom_id": "x", "url": "/v1/completions", "body": {"prompt": "a"}})
        batch = wait_for_status(client, create(client, [1], other), "completed")
        assert "the batch's endpoint" in content(client, batch.error_file_id)[0]["error"]["message"]
        assert [each.id for each in client.batches.list(limit=1)] == [batch.id, failed.id]
        for call in (client.files.content, client.files.delete, client.batches.retrieve, client.batches.cancel):
            with pytest.raises(openai.NotFoundError):
                call("jobs.sqlite")
        with pytest.raises(openai.BadRequestError, match="only for batches"):
            client.files.create(file=("a", b"a"), purpose="fine-tune")
        assert served.post("/v1/files", a=1).status_code == 400
        file = client.files.create(file=("../é;\u202e.html", b"<b>"), purpose="batch")
        headers = served.http.get(f"/v1/files/{file.id}/content").headers
        assert headers["content-disposition"] == "attachment; filename*=utf-8''%C3%A9%3B%E2%80%AE.html"
        monkeypatch.setattr(batches, "MAX_FILE_BYTES", 10)
        assert (
            served.http.post("/v1/files", files={"file": b"a" * 70_000}, data={"purpose": "batch"}).status_code == 413
        )


@pytest.fixture
def fill_disk(tmp_path):
    """Makes the folder of batches and of responses a small disk of its own. Gives a function that fills it."""
    mounted = []
    for name in ("batches", "responses"):
        (folder := tmp_path / name).mkdir()
        if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder], capture_output=True).returncode:
            pytest.skip("needs the right to mount a tmpfs")
        mounted.append(folder)

    def fill():
        for folder in mounted:
            with pytest.raises(OSError, match="No space"), (folder / "filler").open("ab", buffering=0) as file:
                while file.write(bytes(4096)):
                    pass

    yield fill
    subprocess.run(["umount", "--lazy", *mounted], check=True)


@pytest.mark.slow
def test_on_a_full_disk_deleting_works_and_a_batch_waits_and_says_why(tiny, steps, fill_disk):
    with serving(tiny, parallel=2, drafts=False) as served:
        client = served.openai.with_options(max_retries=0)
        response = client.responses.create(model="tiny", input="a", max_output_tokens=16)
        large, empty = (client.files.create(file=("a", b" " * size), purpose="batch") for size in (1 << 20, 0))
        batch = start_half_done_batch(served, steps, range(20))
        fill_disk()
        steps.resume()
        wait_until(lambda: "disk" in (client.batches.retrieve(batch.id).waiting or ""), pause=0.05)
        fill_disk()
        with pytest.raises(openai.InternalServerError, match="disk is full"):
            client.files.create(file=("a", b" " * 10_000), purpose="batch")
        client.responses.delete(response.id)
        assert client.files.delete(empty.id).deleted and client.files.delete(large.id).deleted
        batch = wait_for_status(client, batch, "completed")
        assert batch.request_counts.completed == 20 and batch.waiting is None
