import errno
import os
import random
import shutil
import stat
import uuid
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from shoal.backends.contract import CacheEntry
from shoal.backends.disk.folder import BufferPool, CacheFolder, aligned_buffers
from shoal.backends.disk.store import EntryStore
from shoal.checkpoints.direct import ALIGNMENT, aligned

SALT = bytes(range(32))
ROOM = aligned(3 * ALIGNMENT)
ENTRIES = {CacheEntry(pool, bytes([pool]) * 20): data for pool, data in enumerate(aligned_buffers([0, 8, 16], ROOM))}
for entry, data in ENTRIES.items():
    data[: entry.pool * 8] = np.arange(entry.pool * 8) + entry.pool
SAMPLE = Path(__file__).parents[2] / "expected/stored/prompt-cache"


def readable(path, salt=SALT):
    store = EntryStore(CacheFolder(path, 100_000), salt)
    store.scan()
    buffers = {entry: aligned_buffers([len(data)])[0] for entry, data in ENTRIES.items()}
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
    for at in [*range(10 + 3 * 46), *rng.sample(range(ALIGNMENT, len(whole)), 40)]:  # the records, and then entries
        flipped = whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :]
        for data in (flipped, whole[:at]):
            (tmp_path / sample.name).write_bytes(data)
            assert len(readable(tmp_path)) < len(ENTRIES)


def test_files_are_private_and_a_deleted_folder_or_a_killed_writer_does_no_harm(tmp_path):
    path = tmp_path / "prompt-cache" / "1"
    store = EntryStore(CacheFolder(path, 100_000), SALT)
    store.write(list(ENTRIES.items()), ROOM)
    shutil.rmtree(path.parent)
    assert not store.read(next(iter(ENTRIES)), np.zeros(0, np.uint8))
    store.folder.trim()
    (path / "unfinished").write_bytes(b"half")
    store.write(list(ENTRIES.items()), ROOM)
    assert readable(path) == list(ENTRIES) and not (path / "unfinished").exists()
    if os.name == "posix":
        assert {stat.S_IMODE(each.stat().st_mode) for each in path.iterdir()} == {0o600}
        assert {stat.S_IMODE(each.stat().st_mode) for each in (path, path.parent)} == {0o700}


def test_the_least_recently_used_file_goes_first_whoever_wrote_it(tmp_path):
    one, other = CacheFolder(tmp_path, 3 * ALIGNMENT), CacheFolder(tmp_path, 3 * ALIGNMENT)
    for name in ("fa", "fb", "fc"):
        one.write(name, aligned_buffers([ALIGNMENT]))
    one.touch(["fa", "fc", "fb"])
    other.write("fd", aligned_buffers([ALIGNMENT]))
    other.write("fe", aligned_buffers([4 * ALIGNMENT]))
    assert one.names("f") == {"fa", "fc", "fd"}


def test_a_use_by_another_server_counts_after_the_folder_was_last_listed(tmp_path):
    one, other = CacheFolder(tmp_path, 3 * ALIGNMENT), CacheFolder(tmp_path, 3 * ALIGNMENT)
    for name in ("fa", "fb", "fc"):
        one.write(name, aligned_buffers([ALIGNMENT]))
    one.touch(["fc", "fb", "fa"])
    one.trim()
    other.touch(["fa"])
    one.write("fd", aligned_buffers([ALIGNMENT]))
    assert one.names("f") == {"fa", "fc", "fd"}


def test_room_is_used_again_with_clean_padding_until_it_is_freed():
    spare = BufferPool()
    (room := spare.take(2 * ALIGNMENT))[:] = 1
    spare.give_back(room)
    spare.free(idle_seconds=1000)
    assert spare.take(ALIGNMENT) is room and spare.take(ALIGNMENT) is not room
    assert [data.sum() for data in aligned_buffers([5, 7], room)] == [5, 7]
    spare.give_back(room)
    assert len(spare.take(3 * ALIGNMENT)) >= 3 * ALIGNMENT
    spare.give_back(room)
    spare.free()
    assert spare.take(ALIGNMENT) is not room


def test_the_disks_last_gigabyte_is_left_alone(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=900_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match="under 1 GB free"):
        CacheFolder(tmp_path, 3 * ALIGNMENT).write("file", aligned_buffers([ALIGNMENT]))


def test_a_file_system_without_direct_io_works_too(tmp_path, monkeypatch):
    def refusing(path, flags, *rest, real=os.open, **more):
        if flags & getattr(os, "O_DIRECT", 0):
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(path, flags, *rest, **more)

    monkeypatch.setattr(os, "open", refusing)
    EntryStore(CacheFolder(tmp_path, 100_000), SALT).write(list(ENTRIES.items()), ROOM)
    assert readable(tmp_path) == list(ENTRIES)


def test_a_key_within_its_share_loses_nothing_to_another(tmp_path):
    folder, block = CacheFolder(tmp_path, 10 * ALIGNMENT), aligned_buffers([ALIGNMENT])

    def held_after(owner, count):
        for _ in range(count):
            folder.write(f"{owner or 'nobody'}-{uuid.uuid4().hex}", block, owner)
        return Counter(path.name.partition("-")[0] for path in tmp_path.glob("*-*"))

    held_after("", 3), held_after("ann", 3)
    assert held_after("bob", 30) == {"ann": 3, "bob": 7}
    assert held_after("ann", 30) == {"ann": 5, "bob": 5}
    for path in tmp_path.glob("bob-*"):  # he left long ago
        os.utime(path, (0, 0))
    folder = CacheFolder(tmp_path, 10 * ALIGNMENT)
    assert held_after("ann", 5) == {"ann": 10}
