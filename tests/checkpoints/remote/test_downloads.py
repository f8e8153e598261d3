import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import hf_xet
import huggingface_hub
import pytest

import shoal
from shoal.checkpoints.locate import locate, open_checkpoint
from shoal.checkpoints.remote import downloads, hub_client
from shoal.checkpoints.remote import hub as cache
from tests.support.models import write_folder

FILE = "model.safetensors"


@pytest.fixture
def weights(hub, tiny):
    hub.add_folder("team/tiny", tiny)
    return (tiny / FILE).read_bytes()


@pytest.fixture
def partial(hub, weights, monkeypatch):
    """What a command left that gave up after 3,000 bytes."""
    hub.drop_after[FILE] = 3000
    with monkeypatch.context() as patch, pytest.raises(shoal.ShoalError, match="try again"):
        patch.setattr(hub_client, "_RETRIES", 0)
        locate("team/tiny")
    (path,) = hub.cache.glob("*/blobs/*.incomplete")
    assert path.read_bytes() == weights[:3000] and not cache.find_cached("team/tiny")
    hub.sent.clear()
    return path


def starts(hub):
    return [start for file, start in hub.sent if file == FILE]


def test_a_dropped_connection_resumes_where_it_stopped_and_progress_follows(hub, weights):
    progress = []
    hub.drop_after[FILE] = 3000
    hub.on_send = lambda: progress.extend(downloads.active_downloads())
    assert (locate("team/tiny") / FILE).read_bytes() == weights
    assert starts(hub) == [0, 3000]
    assert progress == [(f"team/tiny/{FILE}", done, len(weights)) for done in (0, 3000)]
    assert not downloads.active_downloads()


def test_a_killed_command_is_resumed_by_the_next(hub, weights):
    killed = threading.Event()
    hub.drop_after[FILE] = 100_000
    hub.on_send = lambda: len(starts(hub)) < 2 or killed.wait(60)
    with subprocess.Popen([sys.executable, "-m", "shoal", "pull", "team/tiny"]) as process:
        while len(starts(hub)) < 2 and process.poll() is None:
            time.sleep(0.02)
        process.kill()
    killed.set()
    assert (locate("team/tiny") / FILE).read_bytes() == weights
    assert 50_000 < starts(hub)[2] <= 100_000  # less what was still in its buffer


@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_the_hubs_own_library_finds_a_resumed_file(hub, weights, partial, ignores_ranges):
    hub.ignores_ranges = ignores_ranges
    locate("team/tiny")
    assert starts(hub) == [0 if ignores_ranges else 3000] and not partial.exists()
    assert Path(huggingface_hub.hf_hub_download("team/tiny", FILE, local_files_only=True)).read_bytes() == weights
    assert not huggingface_hub.scan_cache_dir(hub.cache).warnings


def test_a_file_too_large_for_http_resumes_through_xet(hub, weights, partial, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet-cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setattr(huggingface_hub.constants, "MAX_HTTP_DOWNLOAD_SIZE", 1000)
    hub.xet_url = f"local://{tmp_path / 'xet'}"  # the client's own store in a folder
    with hf_xet.XetSession().new_upload_commit(endpoint=hub.xet_url) as commit:
        # The store's first bytes are wrong, so only a download that skips them passes the checksum.
        upload = commit.start_upload_bytes(bytes(3000) + weights[3000:])
    hub.xet[FILE] = upload.result().xet_info.hash
    del commit, upload
    assert (locate("team/tiny") / FILE).read_bytes() == weights
    assert not starts(hub)


@pytest.mark.parametrize("content", [b"wrong" * 600, bytes(1 << 20)], ids=["wrong", "too long"])
def test_a_damaged_start_is_found_and_deleted(hub, weights, partial, content):
    partial.write_bytes(content)
    with pytest.raises(shoal.ShoalError, match="damaged"):
        locate("team/tiny")
    assert (locate("team/tiny") / FILE).read_bytes() == weights


def test_the_disk_must_have_room_for_what_is_missing(hub, weights, partial, monkeypatch):
    usage = shutil.disk_usage(hub.cache)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=len(weights) - 3001))
    with pytest.raises(shoal.ShoalError, match=r"more on the disk of .* HF_HUB_CACHE"):
        locate("team/tiny")
    assert not starts(hub)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=len(weights) - 3000))
    assert locate("team/tiny")


def test_rm_deletes_an_unfinished_download(hub, partial):
    cache.remove("team/tiny")
    assert not partial.exists()


def test_parts_download_at_the_same_time(hub, tmp_path):
    hub.add_folder("team/model", write_folder(tmp_path / "model", sharded=True))
    folder, all_four = locate("team/model", weights=False), threading.Barrier(4, timeout=30)
    hub.on_send = all_four.wait
    cache.download_weights(folder)
    assert cache.find_cached("team/model") and not all_four.broken


def test_a_file_system_with_no_links_keeps_one_copy(hub, weights, monkeypatch):
    def refuse(*_):
        raise PermissionError

    folder = locate("team/tiny", weights=False)
    monkeypatch.setattr(os, "symlink", refuse)
    cache.download_weights(folder)
    assert (folder / FILE).read_bytes() == weights
    assert len(weights) not in [blob.stat().st_size for blob in hub.cache.glob("*/blobs/*")]


@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_one_file_comes_in_several_ranges_at_once(hub, weights, partial, monkeypatch, ignores_ranges):
    monkeypatch.setattr(downloads, "_RANGE_BYTES", 10_000)
    first_eight, hub.ignores_ranges, hub.drop_after[FILE, 103_000] = threading.Barrier(8, timeout=30), ignores_ranges, 5
    hub.on_range = lambda: 1 < len(hub.ranges) <= 9 and first_eight.wait()  # the first asks whether ranges work
    assert (locate("team/tiny") / FILE).read_bytes() == weights
    assert ignores_ranges or (not first_eight.broken and (FILE, 103_005, 9995) in hub.ranges)
    assert len(starts(hub)) == 1  # the last range, or the whole file


def test_every_kind_of_request_waits_as_long_as_a_429_says(hub, weights, monkeypatch, caplog):
    seen, waits = set(), []

    def is_first(request):
        key = request.command, request.path, request.headers.get("Range")
        return (FILE in request.path or "/api/" in request.path) and key not in seen and not seen.add(key)

    hub.limited = is_first
    monkeypatch.setattr(hub_client, "time", SimpleNamespace(sleep=waits.append))
    monkeypatch.setattr(downloads._Transfer, "sleep", lambda _, seconds: waits.append(seconds))
    open_checkpoint(locate("team/tiny", weights=False), partial=True)
    assert (locate("team/tiny") / FILE).read_bytes() == weights
    assert waits == [124] * 5  # the listing, the size, two parts of the header, and the weights
    assert "too many requests from here, so waiting 124 s" in caplog.text
