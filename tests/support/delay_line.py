"""Makes two TAP interfaces, and forwards frames between them after a delay: delay_line NAME NAME SECONDS"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque
from contextlib import suppress

_TUNSETIFF, _TAP_WITHOUT_HEADER = 0x400454CA, 0x1002


def open_tap(name):
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_WITHOUT_HEADER))
    return tap


def main():
    taps, delay, frames = [open_tap(name) for name in sys.argv[1:3]], float(sys.argv[3]), deque()
    with suppress(OSError):  # real-time priority keeps the delay steady on busy cores
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    print("ready", flush=True)
    while True:
        for tap in select.select(taps, [], [], max(0, frames[0][0] - time.monotonic()) if frames else None)[0]:
            frames.append((time.monotonic() + delay, taps[tap == taps[0]], os.read(tap, 65536)))
        while frames and frames[0][0] <= time.monotonic():
            with suppress(OSError):  # the interface is down
                os.write(*frames.popleft()[1:])


if __name__ == "__main__":
    main()
