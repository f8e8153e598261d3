"""What an open dashboard costs a busy server: 16 streams, with each view open in headless Chromium and with none.

python -m benchmarks.dashboard [MODEL]

The browser is paused between its turns. It shares the server's cores, so the slowdown is what someone sees on the
server's own machine. A browser elsewhere costs only the polls, whose CPU time is measured apart.
"""

import shutil
import statistics
import sys
import time

import httpx
import psutil
from playwright.sync_api import sync_playwright

from benchmarks.overhead import server_seconds
from benchmarks.support.files import gguf_file
from benchmarks.support.server import ServerProcess, serve
from shoal._host import usable_cores

_ROUNDS, _STEPS, _POLLS = 9, 24, 500


def poll_seconds(server: ServerProcess) -> float:
    """The server's CPU time for one poll, with 64 requests to report."""
    before = sum(server.process.cpu_times()[:2])
    with httpx.Client(trust_env=False) as client:
        for _ in range(_POLLS):
            client.get(f"{server.url}/dashboard/state").raise_for_status()
    return (sum(server.process.cpu_times()[:2]) - before) / _POLLS


def main() -> None:
    path = gguf_file(sys.argv[1] if sys.argv[1:] else "1.7B-Q4_0")
    with serve(path, "--no-drafts", "--disk-cache", 0) as server, sync_playwright() as playwright:
        port = int(server.url.rpartition(":")[2])
        for _ in range(4):
            server_seconds(port, 4)
        seconds = poll_seconds(server)
        print(f"a poll takes {seconds * 1e3:.1f} ms of CPU: {seconds / usable_cores():.2%} of the cores")
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        browser = [each for each in psutil.Process().children(recursive=True) if "chrom" in each.name()]
        for view in ("chat", "engine"):
            page.goto(f"{server.url}/#{view}")
            time.sleep(3)
            costs = []
            for _ in range(_ROUNDS):
                for process in filter(psutil.Process.is_running, browser):
                    process.suspend()
                alone = server_seconds(port, _STEPS)
                for process in filter(psutil.Process.is_running, browser):
                    process.resume()
                costs.append(1 - alone / server_seconds(port, _STEPS))
            low, middle, high = statistics.quantiles(costs)
            print(f"{view}, on the same cores: {middle:.1%} slower; the middle half is {low:.1%} to {high:.1%}")


if __name__ == "__main__":
    main()
