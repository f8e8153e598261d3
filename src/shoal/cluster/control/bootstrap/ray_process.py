"""Ray's settings, and the child process that runs Ray on this machine."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from shoal._errors import ClusterError, first_line
from shoal._host.installing import install_command
from shoal.cluster.data.channel import TlsFiles
from shoal.options import ComputeOptions

NODE_VARIABLE = "SHOAL_NODE"  # a `ComputeOptions` as JSON, which Ray's workers inherit

_TLS_FILES = {"RAY_TLS_SERVER_CERT": "node.crt", "RAY_TLS_SERVER_KEY": "node.key", "RAY_TLS_CA_CERT": "ca.crt"}


def require_extra() -> None:
    if not (find_spec("ray") and find_spec("zeroconf")):
        raise ClusterError(f"clusters need Ray and zeroconf; run `{install_command('cluster')}`")


def configure(token: str, tls: Path | None, *, loopback: bool) -> None:
    """Set Ray's environment variables. Ray reads them on import, in this process and in its children."""
    if tls:
        for name in _TLS_FILES.values():
            if not os.access(tls / name, os.R_OK):
                needed = ", ".join(_TLS_FILES.values())
                raise ClusterError(f"can't read {tls / name}; `cluster_tls` needs {needed}", "cluster_tls")
        os.environ.update({variable: str(tls.resolve() / name) for variable, name in _TLS_FILES.items()})
    os.environ.update(
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=token,
        RAY_USE_TLS="1" if tls else "0",
        RAY_USAGE_STATS_ENABLED="0",
        # Macs need 1. On any system, 0 keeps Ray from replacing 127.0.0.1 with the network's address.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0" if loopback else "1",
        RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL="minor",
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
        RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO="0",  # or a node that claims no GPU from Ray would see none
    )


def tls_files() -> TlsFiles | None:
    """The TLS files that Ray uses on this machine, whether `configure` or another program has set Ray up."""
    if os.environ.get("RAY_USE_TLS", "").lower() not in ("1", "true"):
        return None
    return TlsFiles(*(Path(os.environ[variable]) for variable in _TLS_FILES))


class RayDaemon:
    """Runs `daemon.py`, which watches a pipe from this process and so exits with it, even after a SIGKILL."""

    def __init__(self, address: str, head: str | None, options: ComputeOptions) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("daemon.py"), address, head or ""],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {NODE_VARIABLE: options.model_dump_json()},
            start_new_session=True,
        )
        assert self._process.stdout
        try:
            report = json.loads(self._process.stdout.readline() or '{"error": "it ended at once"}')
            if "error" in report:
                raise ClusterError(
                    f"Ray failed to start on {address} ({first_line(report['error'])}); check that no firewall is "
                    "between the machines, and that they have the same authority in `cluster_tls`"
                )
        except BaseException:
            self.close()
            raise
        self.ray_address: str = report["address"]
        self.folder: str = report["folder"]

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        self._process.communicate()
