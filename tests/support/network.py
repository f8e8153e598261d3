"""Test hosts: network namespaces joined by veth to a bridge with no route out. Ray starts only in these."""

import inspect
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil

from shoal import _host
from tests.support.certificates import write_certificates
from tests.support.serving import wait_until

TOKEN = "a token for these tests only"
ROOT = Path(__file__).parents[2]

_USER = [] if os.name != "posix" or os.getuid() == 0 else ["--user", "--map-root-user"]
_PATH = {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}


def has_tool(name):
    return shutil.which(name, path=_PATH["PATH"]) is not None


def is_available():
    tools = all(map(has_tool, ("ip", "unshare", "nsenter")))
    return tools and subprocess.run(["unshare", *_USER, "--net", "true"], capture_output=True).returncode == 0


class Namespace:
    """A network namespace, kept alive by a shell that waits on its standard input."""

    def __init__(self, stack, command):
        self._stack = stack
        holder = subprocess.Popen([*command, "sh", "-c", "echo; read x"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        stack.enter_context(holder).stdout.readline()
        self.pid = holder.pid
        self.enter = ["nsenter", "-t", str(self.pid), "-n", *(["-U", "--preserve-credentials"] if _USER else [])]
        self.run("ip link set lo up")

    def run(self, script):
        command = [*self.enter, "sh", "-ec", script]
        return subprocess.run(command, env=os.environ | _PATH, check=True, stdout=subprocess.PIPE, text=True).stdout

    def start(self, *command, env=None):
        log = self._stack.enter_context(tempfile.TemporaryFile("a+"))  # noqa: SIM115
        process = subprocess.Popen(
            [*self.enter, *map(str, command)], env=os.environ | _PATH | (env or {}), stdout=log, stderr=log, cwd=ROOT
        )
        process.log = lambda: os.pread(log.fileno(), 1 << 20, 0).decode()
        self._stack.callback(_stop, process)
        return process


def isolated(stack):
    """A namespace with only loopback."""
    return Namespace(stack, ["unshare", *_USER, "--net"])


class Host(Namespace):
    """One machine. `process` is the last `shoal` command that it started."""

    def __init__(self, lab, number):
        super().__init__(lab.stack, [*lab.switch.enter, "unshare", "--net"])
        self.address, self.port, self.home = f"10.77.0.{number}", f"port{number}", lab.folder / f"home{number}"
        self.home.mkdir()
        (kernels := _host.home() / "kernels").mkdir(parents=True, exist_ok=True)
        (self.home / "kernels").symlink_to(kernels)  # compiling them would be half of a node's work in a test
        self.process = self._delay_line = None
        self._mac = f"02:00:00:00:00:{number:02x}"  # the same on any link, so that connections outlive a change
        self._add_veth(lab.switch)

    def shoal(self, *arguments, core=None, **env):
        env = {"SHOAL_HOME": str(self.home), "SHOAL_CLUSTER_TOKEN": TOKEN} | env
        pinned = [] if core is None else ["taskset", "-c", core]
        self.process = self.start(*pinned, sys.executable, "-m", "shoal", *arguments, env=env)
        return self.process

    def serve(self, model, *arguments, **options):
        """Returns once nodes can join, since a node that finds no head gives up after 20 s."""
        process = self.shoal("serve", model, "--cluster", "--host", self.address, *arguments, **options)
        if "--ray-address" not in arguments:
            wait_until(lambda: "shoal join" in process.log() or process.poll() is not None, 120, pause=0.02)
        return process

    def client(self, address=None):
        path = self.home.with_suffix(".socket")
        relay = inspect.getsource(_relay) + "\nimport sys; _relay(*sys.argv[1:])"  # without this module's slow imports
        self.start(sys.executable, "-c", relay, path, address or self.address)
        wait_until(path.exists)
        client = httpx.Client(transport=httpx.HTTPTransport(uds=str(path)), base_url="http://localhost", timeout=300)
        return self._stack.enter_context(client)

    def processes(self):
        top = psutil.Process(self.process.pid)
        return [top, *top.children(recursive=True)]

    def crash(self):
        """Kill all its processes with no chance to clean up, as a power cut would."""
        processes = self.processes()
        folders = {part.partition("=")[2] for p in processes for part in p.cmdline() if part.startswith("--temp_dir=")}
        _signal_all(processes, signal.SIGSTOP)
        _signal_all(processes, signal.SIGKILL)
        self.process.wait()
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)

    def freeze(self, processes=None):
        """Stop all its processes, which is quicker if they are given. Its kernel goes on acknowledging packets."""
        processes = processes or self.processes()
        self._stack.callback(_signal_all, processes, signal.SIGCONT)
        _signal_all(processes, signal.SIGSTOP)

    def thaw(self):
        _signal_all(self.processes(), signal.SIGCONT)

    def block(self, rule=""):
        """Drop the packets that match an nftables rule, in both directions; by default all."""
        chains = " ".join(
            f"chain {hook} {{ type filter hook {hook} priority 0; {side} != lo {rule} drop; }};"
            for hook, side in (("input", "iifname"), ("output", "oifname"))
        )
        self.run(f"nft 'table inet cut {{ {chains} }}'")

    def delay(self, switch, seconds):
        """Replace the link by one with this delay each way. It runs in Python, as not every kernel has netem."""
        near, far, old = f"{self.port}a{seconds * 1e6:.0f}", f"{self.port}b", self._delay_line
        if seconds:
            self._delay_line = switch.start(sys.executable, "-m", "tests.support.delay_line", near, far, seconds)
            wait_until(self._delay_line.log)
        if old:
            _stop(old)  # its interfaces go with it
        else:
            switch.run(f"ip link del {self.port}")
        if not seconds:
            self._delay_line = None
            return self._add_veth(switch)
        switch.run(f"ip link set {near} master lan up; ip link set {far} netns {self.pid} name eth0")
        self._configure_eth0()

    def _add_veth(self, switch):
        switch.run(f"ip link add {self.port} type veth peer name eth0 netns {self.pid}")
        switch.run(f"ip link set {self.port} master lan up")
        self._configure_eth0()

    def _configure_eth0(self):
        self.run(f"ip link set eth0 address {self._mac}")
        # The gateway has no other interface. It is there so that a packet for the outside would be sent, and seen.
        self.run(f"ip addr add {self.address}/24 dev eth0; ip link set eth0 up; ip route add default via 10.77.0.254")

    def unblock(self):
        self.run("nft delete table inet cut")


class Lab:
    """Several hosts on one switch. Leaving the block stops their processes, and prints their logs after an error."""

    def __init__(self, hosts):
        self.stack = ExitStack()
        self.folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory(prefix="lab")))
        self.switch = isolated(self.stack)
        self.switch.run(
            "ip link add lan type bridge mcast_snooping 0; ip addr add 10.77.0.254/24 dev lan; ip link set lan up"
        )
        self.hosts = [Host(self, number) for number in range(1, hosts + 1)]

    def start_cluster(self, model, split, *arguments, tls=False):
        """The first host serves, and the others join. Each has one thread. Returns a client."""
        head, *workers = self.hosts
        shared = ["--threads", 1]
        if tls:
            shared += ["--cluster-tls", write_certificates(self.folder, *(host.address for host in self.hosts))]
        head.serve(model, "--min-nodes", len(self.hosts), "--split", split, *shared, *arguments)
        for worker in workers:
            worker.shoal("join", *shared)
        return head.client()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        for host in self.hosts if kind else ():
            print(f"--- {host.address}\n{host.process.log() if host.process else ''}")
        self.stack.close()


def nodes(client):
    try:
        return client.get("/cluster").json()["nodes"]
    except httpx.TransportError:
        return []


def wait_for_stages(client, count, seconds=180):
    """Wait until exactly `count` stages serve the model. Returns their nodes, in order of layers."""

    def settled():
        stages = [stage for node in nodes(client) for stage in node["stages"]]
        ready = len(stages) == count and all(stage["activity"] in ("idle", "computing") for stage in stages)
        return ready and client.get("/health").status_code == 200

    wait_until(settled, seconds, pause=0.05)
    return sorted((node for node in nodes(client) if node["stages"]), key=lambda node: node["stages"][0]["layers"])


def events(response):
    return (json.loads(line.removeprefix("data: ")) for line in response.iter_lines() if line[:5] == "data:")


def stream_probabilities(client, request, midway=None):
    """The token probabilities of a streamed completion. `midway` is called once, after the first 20 tokens."""
    probabilities = []
    with client.stream("POST", "/completion", json=request | {"stream": True}) as response:
        assert response.status_code == 200, response.read()
        for event in events(response):
            assert "error" not in event, event
            probabilities += event.get("completion_probabilities", [])
            if midway and len(probabilities) > 20:
                midway()
                midway = None
    assert len(probabilities) == request["n_predict"]
    return probabilities


def counter(client, name):
    return float(re.search(rf"^shoal_{name}_total\S* (\S+)$", client.get("/metrics").text, re.MULTILINE)[1])


def _signal_all(processes, number):
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def _stop(process):
    process.terminate()
    try:
        process.wait(30)
    except subprocess.TimeoutExpired:
        process.kill()


def _relay(path, address):
    """Lets a client outside a namespace call the server inside, through a Unix socket. It runs as a script."""
    import asyncio
    import contextlib

    async def copy(reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    async def serve(reader, writer):
        with contextlib.suppress(OSError):
            answers, requests = await asyncio.open_connection(address, 8080)
            await asyncio.gather(copy(reader, requests), copy(answers, writer))
        writer.close()

    async def listen():
        await (await asyncio.start_unix_server(serve, path)).serve_forever()

    asyncio.run(listen())
