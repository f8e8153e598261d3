"""For tests that also run on Windows and macOS."""

import os
import signal
import socket
import sys

import pytest

KILLED = -signal.SIGKILL if os.name == "posix" else 1  # the exit status after `Popen.kill`

needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs a POSIX system")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def hide_refused_socket_options():
    """Python drops those that its version of Windows lacks, but Wine 8 lacks some that it claims to have."""
    for name in {"TCP_KEEPIDLE", "TCP_KEEPINTVL", "TCP_KEEPCNT"} & vars(socket).keys():
        with socket.socket() as probe:
            try:
                probe.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), 1)
            except OSError:
                delattr(socket, name)
