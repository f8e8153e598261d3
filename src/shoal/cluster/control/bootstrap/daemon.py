"""Runs one Ray node until standard input closes or Ray ends, then removes all its processes and files.

python -P daemon.py OWN_ADDRESS HEAD_RAY_ADDRESS

On the head itself, HEAD_RAY_ADDRESS is empty. It prints one line of JSON: Ray's address and folder, or an error.
It imports nothing from Shoal, which would delay the node's start and hold memory for as long as it runs.
"""

import ctypes
import json
import os
import shutil
import signal
import sys
import tempfile
import threading
from contextlib import suppress
from typing import Any, TextIO

import psutil

_SET_CHILD_SUBREAPER = 36
_START_SECONDS = 45
_OPEN_FILES = 8192
_HEAD_SETTINGS = {
    # A silent node is declared dead after about 6 s.
    "health_check_initial_delay_ms": 1000,
    "health_check_period_ms": 500,
    "health_check_timeout_ms": 1500,
    "health_check_failure_threshold": 3,
    "gcs_rpc_server_reconnect_timeout_s": 10,
    "worker_niceness": 0,
    "memory_monitor_refresh_ms": 0,
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    # Timers for tasks and objects, of which Shoal has few. Each tick takes a core from a stage.
    "event_stats": False,
    "gcs_pull_resource_loads_period_milliseconds": 10_000,
    "kill_idle_workers_interval_ms": 10_000,
    "local_fs_monitor_interval_ms": 10_000,
    "object_manager_timer_freq_ms": 1000,
    "raylet_check_gc_period_milliseconds": 10_000,
    "report_worker_backlog_interval_ms": 10_000,
    # Weights travel inside their calls, not through the object store.
    "max_direct_call_object_size": 64 << 20,
    "task_rpc_inlined_bytes_limit": 128 << 20,
}


def _start_ray(address: str, head: str, folder: str) -> Any:
    from ray._private.accelerators import get_all_accelerator_resource_names
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class OfflineNode(Node):
        def start_api_server(self, **_: Any) -> None:
            """Skipped: even with the dashboard and statistics off, it would probe cloud metadata addresses."""

    settings = RayParams(
        gcs_address=head or None,
        node_ip_address=address,
        temp_dir=folder,
        # Shoal claims no Ray resources. Giving the counts skips detection, which for TPUs contacts a metadata host.
        num_cpus=0,
        num_gpus=0,
        resources={name: 0 for name in get_all_accelerator_resource_names() if name != "GPU"},
        object_store_memory=80 << 20,
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,
        dashboard_agent_listen_port=0,
        _system_config=None if head else _HEAD_SETTINGS,  # type: ignore[arg-type]
    )
    return OfflineNode(settings, head=not head, shutdown_at_exit=False, spawn_reaper=True)


def _clean_up_and_exit(folder: str) -> None:
    while children := psutil.Process().children(recursive=True):
        for child in children:
            with suppress(psutil.Error):
                child.kill()
        psutil.wait_procs(children, 2)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _supervise(
    address: str, head: str, folder: str, report: TextIO, started: threading.Event, ended: threading.Event
) -> None:
    # On Linux, Ray's processes die with the thread that started them, so this thread must outlive them.
    try:
        node = _start_ray(address, head, folder)
        print(json.dumps({"address": node.gcs_address, "folder": folder}), file=report, flush=True)
        started.set()
        while not node.dead_processes() and not ended.wait(0.5):
            pass
    except Exception as error:
        print(json.dumps({"error": str(error).strip() or type(error).__name__}), file=report, flush=True)
    finally:
        started.set()
        ended.set()


def _allow_more_files() -> None:
    """Ray wants 8,192 and macOS starts with 256. `ray.init` raises the limit, but starting a node doesn't."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _OPEN_FILES:  # Linux's infinity is negative
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(_OPEN_FILES, hard) if hard >= 0 else _OPEN_FILES, hard))


def main() -> None:
    address, head = sys.argv[1:]
    _allow_more_files()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphaned workers become this process's children
    # Ray puts Unix sockets in it, and their paths must be short.
    is_too_long = os.name == "posix" and len(tempfile.gettempdir()) >= 20
    folder = tempfile.mkdtemp(prefix="shoal-", dir="/tmp" if is_too_long else None)
    report, devnull = os.fdopen(os.dup(1), "w"), os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):
        os.dup2(devnull, stream)
    started, ended = threading.Event(), threading.Event()

    def watch_parent() -> None:
        os.read(0, 1)
        started.set()
        ended.set()

    signal.signal(signal.SIGTERM, lambda *_: _clean_up_and_exit(folder))
    threading.Thread(target=watch_parent, daemon=True).start()
    threading.Thread(target=_supervise, args=(address, head, folder, report, started, ended), daemon=True).start()
    try:
        if started.wait(_START_SECONDS):
            ended.wait()
        else:
            print(json.dumps({"error": f"no answer in {_START_SECONDS} s"}), file=report, flush=True)
    finally:
        _clean_up_and_exit(folder)


if __name__ == "__main__":
    main()
