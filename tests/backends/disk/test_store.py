import random
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest

from shoal.backends.contract import CacheEntry
from shoal.backends.disk.folder import CacheFolder
from shoal.backends.disk.store import EntryStore

SALT = bytes(range(32))
ENTRIES = {CacheEntry(pool, bytes([pool]) * 20): np.arange(pool * 8, dtype=np.uint8) + pool for pool in range(3)}
SAMPLE = Path(__file__).parents[2] / "expected/stored/prompt-cache"


def readable(path, salt=SALT):
    store = EntryStore(CacheFolder(path, 10_000), salt)
    store.scan()
    buffers = {entry: np.zeros_like(data) for entry, data in ENTRIES.items()}
    found = [entry for entry, data in buffers.items() if store.read(entry, data)]
    assert all(np.array_equal(buffers[entry], ENTRIES[entry]) for entry in found)
    return found


def test_version_1_opens_under_its_own_salt_alone(tmp_path):
    path = shutil.copytree(SAMPLE, tmp_path / "1")
    assert readable(path) == list(ENTRIES)
    assert readable(path, SALT[:-1] + b"x") == []  # whose files have the same names


def test_no_flipped_bit_or_cut_gives_wrong_bytes(tmp_path):
    (sample,), rng = SAMPLE.iterdir(), random.Random(0)
    whole = sample.read_bytes()
    for at in range(len(whole)):
        flipped = whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :]
        for data in (flipped, whole[:at]):
            (tmp_path / sample.name).write_bytes(data)
            assert len(readable(tmp_path)) < len(ENTRIES)


def test_files_are_private_and_a_deleted_folder_or_a_killed_writer_does_no_harm(tmp_path):
    path = tmp_path / "prompt-cache" / "1"
    store = EntryStore(CacheFolder(path, 10_000), SALT)
    store.write(list(ENTRIES.items()))
    shutil.rmtree(path.parent)
    assert not store.read(next(iter(ENTRIES)), np.zeros(0, np.uint8))
    store.folder.trim()
    (path / "unfinished").write_bytes(b"half")
    store.write(list(ENTRIES.items()))
    assert readable(path) == list(ENTRIES) and not (path / "unfinished").exists()
    assert {stat.S_IMODE(each.stat().st_mode) for each in path.iterdir()} == {0o600}
    assert {stat.S_IMODE(each.stat().st_mode) for each in (path, path.parent)} == {0o700}


def test_the_least_recently_used_file_goes_first_whoever_wrote_it(tmp_path):
    one, other = CacheFolder(tmp_path, 300), CacheFolder(tmp_path, 300)
    for name in ("fa", "fb", "fc"):
        one.write(name, [bytes(100)])
    one.touch(["fa", "fc", "fb"])
    other.write("fd", [bytes(100)])
    other.write("fe", [bytes(301)])
    assert one.names("f") == {"fa", "fc", "fd"}


def test_the_disks_last_gigabyte_is_left_alone(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=900_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match="under 1 GB free"):
        CacheFolder(tmp_path, 300).write("file", [bytes(100)])
