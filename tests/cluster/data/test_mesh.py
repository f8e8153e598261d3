"""Frames, senders and gathers over loopback, with a thread for each rank."""

import ctypes
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from shoal._errors import ShoalError
from shoal.cluster.data.channel import ChannelEndpoint, Credentials, FrameSender, LinkError, frame_of, wait
from shoal.cluster.data.mesh import Mesh
from tests.support.certificates import tls_files
from tests.support.platforms import needs_posix
from tests.support.serving import wait_until

LARGE = 12 << 20  # more than two sockets' buffers hold


@pytest.fixture(params=["plain", "tls"])
def pair(request, tmp_path):
    credentials = Credentials(b"key", tls_files(tmp_path) if request.param == "tls" else None)
    with closing(ChannelEndpoint("127.0.0.1", credentials)) as endpoint:
        yield lambda: (endpoint.connect(endpoint.address, "test"), endpoint.accept("test"))


def on_each_rank(pair, count, run):
    """The results of `run(rank, mesh, connections)`."""
    peers = [{} for _ in range(count)]
    for first, second in itertools.combinations(range(count), 2):
        peers[first][second], peers[second][first] = pair()
    with ThreadPoolExecutor(count) as pool:
        ranks = [pool.submit(run, rank, Mesh(rank, own), own) for rank, own in enumerate(peers)]
        try:
            return [each.result(60) for each in ranks]
        finally:
            for connection in itertools.chain(*(own.values() for own in peers)):
                connection.abort()


def attempt(mesh, parts):
    """Calls the compiled gather as a stage does, and gives whether it was enough."""
    table = np.array([(np.frombuffer(part, np.uint8).ctypes.data, len(part)) for part in parts], np.int64)
    function, is_done = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(mesh.attempt.function), ctypes.c_int64()
    function(mesh.attempt.state, table.ctypes.data, ctypes.addressof(is_done))
    return bool(is_done)


def gathers(mesh, rank, expected):
    """Rank 1 always takes the way through Python, so that each way meets the other."""
    parts = [memoryview(bytearray(part if each == rank else len(part))) for each, part in enumerate(expected)]
    if rank == 1 or not attempt(mesh, parts):
        mesh.all_gather(parts)
    return [part.obj for part in parts] == expected


def test_a_sender_never_waits_for_its_reader_and_frames_of_any_size_arrive_whole_and_in_order(pair):
    rng, (writer, reader) = random.Random(0), pair()
    sizes = [0, 1, 65_527, 65_528, 65_529, *(rng.randrange(40_000) for _ in range(100)), LARGE, 5, 0, 70_000]
    frames, sender = [rng.randbytes(size) for size in sizes], FrameSender(writer)
    for _ in range(2):
        for frame in frames:
            sender.send(frame_of(frame))
        assert not (writer.is_broken() or reader.is_broken())
        assert all(bytes(reader.receive(10)) == frame for frame in frames)
    reader.abort()
    wait_until(writer.is_broken)
    sender.send(frame_of(b"lost"))


def test_every_rank_gets_all_parts_whether_empty_unequal_or_larger_than_the_buffers(pair):
    rng = random.Random(0)
    sizes = [[0, 0, 0], [LARGE, LARGE, 1], *(rng.choices([0, 1, 4096, 70_000], k=3) for _ in range(40))]
    rounds = [[rng.randbytes(size) for size in each] for each in sizes]
    assert all(on_each_rank(pair, 3, lambda rank, mesh, _: all(gathers(mesh, rank, each) for each in rounds)))


@needs_posix
@pytest.mark.parametrize("arrived", [0, 3, 9, 500, 1009])
def test_a_gather_goes_on_in_python_from_wherever_the_compiled_one_gave_up(pair, request, arrived):
    (own, peer), large, part = pair(), random.Random(0).randbytes(LARGE), random.Random(1).randbytes(1000)
    mesh, frame = Mesh(0, {1: own}), frame_of(b"p", part)
    parts = [memoryview(bytearray(large)), memoryview(bytearray(1000))]
    peer.write_all(frame[:arrived])
    assert not attempt(mesh, parts)  # the peer isn't reading, so this rank's part is stuck too
    peer.write_all(frame[arrived:])
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(lambda: bytes(peer.receive(30)))
        mesh.all_gather(parts)
        assert (received.result(), parts[1]) == (b"p" + large, part)
    peer.send(b"p" + part[::-1])
    wait([own], [], time.monotonic() + 30)  # or the compiled gather could give up before that arrives
    parts[0] = parts[0][:5]
    is_plain = request.node.callspec.params["pair"] == "plain"
    assert attempt(mesh, parts) == is_plain
    if is_plain:
        assert (peer.receive(10), parts[1]) == (b"p" + large[:5], part[::-1])


def test_a_part_that_a_connection_has_read_ahead_is_not_skipped(pair):
    own, peer = pair()
    mesh = Mesh(0, {1: own})
    peer.write_all(memoryview(bytes(frame_of(b"pone")) + bytes(frame_of(b"ptwo"))))
    mesh.all_gather([memoryview(bytearray(3)) for _ in range(2)])
    peer.send(b"psix")
    assert all(gathers(mesh, 0, [b"", part]) for part in (b"two", b"six"))


@pytest.mark.parametrize("gathers_done", [0, 1, 2])
def test_a_rank_that_fails_ends_the_step_on_all_and_the_next_step_works(pair, gathers_done):
    failed, next_step = [[b"a", b"b", b"c"], [bytes(LARGE), b"e", b"f"]], [b"g", b"h", b"i"]

    def run(rank, mesh, _):
        error = "out of memory" if rank == 1 else ""
        try:
            assert all(gathers(mesh, rank, each) for each in failed[: gathers_done if rank == 1 else None])
        except ShoalError as raised:
            error = str(raised)
        mesh.end_step(error)
        assert gathers(mesh, rank, next_step)
        return error

    others = "out of memory" if gathers_done < 2 else ""
    assert on_each_rank(pair, 3, run) == [others, "out of memory", others]


def test_a_gather_that_waits_ends_when_a_link_is_aborted_and_names_the_peer(pair):
    def run(rank, mesh, connections):
        if rank == 2:
            for connection in connections.values():
                connection.receive(10)
                connection.abort()
            return None
        with pytest.raises(LinkError) as raised:
            gathers(mesh, rank, [b"a", b"b", b"c"])
        return raised.value.peer

    assert on_each_rank(pair, 3, run) == [2, 2, None]
