"""Who may connect, on this test's own loopback listeners."""

import pickle
import random
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

import pytest

from shoal.cluster.data.channel import MAX_HANDSHAKES, ChannelEndpoint, Connection, Credentials, LinkError, connect
from tests.support.certificates import tls_files

KEY = b"the cluster's key"


@pytest.fixture(params=["plain", "tls"])
def credentials(request, tmp_path):
    return Credentials(KEY, tls_files(tmp_path) if request.param == "tls" else None)


@pytest.fixture
def endpoint(credentials):
    with closing(ChannelEndpoint("127.0.0.1", credentials)) as endpoint:
        yield endpoint


def pair(endpoint, name="steps"):
    return endpoint.connect(endpoint.address, name), endpoint.accept(name, 10)


def carries(dialled, accepted):
    dialled.send(b"there", 10)
    accepted.send(b"and back", 10)
    return (accepted.receive(10), dialled.receive(10)) == (b"there", b"and back")


def test_connections_are_told_apart_by_name(endpoint):
    endpoint.serve("echo", lambda connection: connection.send(connection.receive()))
    first, second, echo = (endpoint.connect(endpoint.address, name) for name in ("chain 1", "chain 2", "echo"))
    assert carries(second, endpoint.accept("chain 2")) and carries(first, endpoint.accept("chain 1"))
    echo.send(b"hello")
    assert echo.receive(10) == b"hello"


def test_a_dialler_with_another_key_is_never_accepted(endpoint, credentials):
    with pytest.raises(OSError):
        connect(endpoint.address, "steps", replace(credentials, key=b"another"), 0.01)
    with pytest.raises(TimeoutError):
        endpoint.accept("steps", 0.05)
    assert carries(*pair(endpoint))


def test_a_listener_without_the_key_is_refused_even_if_it_returns_the_diallers_own_proof():
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        dialled = pool.submit(connect, listener.getsockname(), "steps", Credentials(KEY), 5)
        impostor = Connection(listener.accept()[0])
        listener.close()
        impostor.send(bytes(32))
        reply = bytes(impostor.receive(10))
        impostor.send(reply[32:64])
        assert isinstance(dialled.exception(20), OSError) and KEY not in reply
        with pytest.raises(ConnectionError):
            impostor.receive(10)


@pytest.mark.parametrize("credentials", ["plain"], indirect=True)
def test_a_recorded_handshake_opens_no_other_connection_and_no_other_name(endpoint, credentials):
    def challenged():
        connection = Connection(socket.create_connection(endpoint.address))
        return connection, bytes(connection.receive(10))

    def reply_to(challenge):
        with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
            dialler = Connection(socket.create_connection(listener.getsockname()))
            pool.submit(credentials.greet, dialler, "chain 1")
            with listener.accept()[0] as accepted:
                recorder = Connection(accepted)
                recorder.send(challenge)
                return bytes(recorder.receive(10))

    (original, challenge), (replayed, _), (renamed, other_challenge) = challenged(), challenged(), challenged()
    recorded = reply_to(challenge)
    original.send(recorded)
    assert len(original.receive(10)) == 32
    for connection, reply in (replayed, recorded), (renamed, reply_to(other_challenge).replace(b"chain 1", b"chain 2")):
        connection.send(reply)
        with pytest.raises(ConnectionError):
            connection.receive(10)


@pytest.mark.parametrize("credentials", ["tls"], indirect=True)
def test_under_tls_the_key_alone_is_not_enough(endpoint, credentials, tmp_path):
    other = tls_files(tmp_path / "other")
    unknown_to_the_listener = replace(other, authority=credentials.tls.authority)
    distrusts_the_listener = replace(credentials.tls, authority=other.authority)
    for tls in unknown_to_the_listener, distrusts_the_listener:
        with pytest.raises(OSError):
            connect(endpoint.address, "steps", Credentials(KEY, tls), 0.01)
    with pytest.raises(TimeoutError):
        endpoint.accept("steps", 0.05)


def test_garbage_huge_lengths_resets_and_idle_connections_stop_nothing(endpoint):
    before, rng = pair(endpoint), random.Random(0)
    garbage = [b"", b"GET / HTTP/1.1\r\n\r\n", struct.pack("<Q", 2**64 - 1), struct.pack("<Q", 1 << 40), bytes(8)]
    garbage += [struct.pack("<Q", size) + rng.randbytes(size) for size in (1, 63, 64, 80, 2000)]
    for data in [*garbage, rng.randbytes(1 << 20)]:
        for resets in (False, True):
            with socket.create_connection(endpoint.address) as stranger, suppress(ConnectionError):
                stranger.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))
                stranger.sendall(data)
    with ExitStack() as stack:
        for number in range(2 * MAX_HANDSHAKES):
            stack.enter_context(socket.create_connection(endpoint.address)).sendall(b"\x16" * (number % 2))
        assert carries(*before) and carries(*pair(endpoint))


def test_a_link_error_keeps_its_peer_on_the_way_to_the_head():
    arrived = pickle.loads(pickle.dumps(LinkError(2, "timed out")))
    assert (arrived.peer, str(arrived)) == (2, "timed out")
