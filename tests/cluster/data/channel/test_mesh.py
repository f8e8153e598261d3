"""Frames, senders and gathers over loopback, with a thread for each rank."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from shoal._errors import ShoalError
from shoal.cluster.data.channel.connection import LinkError, frame_of
from shoal.cluster.data.channel.endpoint import Endpoint
from shoal.cluster.data.channel.handshake import Credentials
from shoal.cluster.data.channel.mesh import Mesh
from shoal.cluster.data.channel.sender import Sender
from tests.support.certificates import tls_files
from tests.support.serving import wait_until

LARGE = 12 << 20  # more than two sockets' buffers hold


@pytest.fixture(params=["plain", "tls"])
def pair(request, tmp_path):
    credentials = Credentials(b"key", tls_files(tmp_path) if request.param == "tls" else None)
    with closing(Endpoint("127.0.0.1", credentials)) as endpoint:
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


def gathers(mesh, rank, expected):
    parts = [memoryview(bytearray(part if each == rank else len(part))) for each, part in enumerate(expected)]
    mesh.all_gather(parts)
    return [part.obj for part in parts] == expected


def test_a_sender_never_waits_for_its_reader_and_frames_of_any_size_arrive_whole_and_in_order(pair):
    rng, (writer, reader) = random.Random(0), pair()
    sizes = [0, 1, 65_527, 65_528, 65_529, *(rng.randrange(40_000) for _ in range(100)), LARGE, 5, 0, 70_000]
    frames, sender = [rng.randbytes(size) for size in sizes], Sender(writer)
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
