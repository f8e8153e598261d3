"""The head's connection to Ray, and the thread that watches the nodes and keeps every model placed."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

import ray

from shoal._errors import ClusterError, first_line
from shoal.backends.common.sizing import Capacity, Sizing
from shoal.backends.contract import ClusterExecutors
from shoal.cluster.control.bootstrap.ray_process import tls_files
from shoal.cluster.control.deployment import Deployment
from shoal.cluster.control.membership import REPORT_SECONDS, LinkSurvey, Member
from shoal.cluster.control.node import LiveChains
from shoal.cluster.control.planner import Planner
from shoal.cluster.data.channel import Credentials
from shoal.cluster.data.transfer import SourceFiles, make_paths_portable
from shoal.cluster.status import ClusterStatus, NodeStatus
from shoal.models.spec import Model
from shoal.options import ComputeOptions

log = logging.getLogger(__name__)

_LIST_SECONDS = 1  # between asking Ray for its nodes
_FORMING_SECONDS = 0.1  # the same, until `min_nodes` have joined
_RESTART_SECONDS = 2  # wait before a failed node that Ray still lists gets a new actor
_UNUSABLE_SECONDS = 60  # the same wait, for a node whose actor never started


class Head:
    """Deploys models on the cluster and reports its nodes. Its methods are thread-safe."""

    def __init__(
        self,
        address: str,
        options: ComputeOptions,
        new_planner: Callable[[Model, Sizing], Planner],
        min_nodes: int,
        **connection: Any,
    ) -> None:
        make_paths_portable()
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **connection)
        except Exception as error:
            raise ClusterError(
                f"can't connect to Ray at {address} ({first_line(error)}); run this on one of its nodes, "
                "with its token in SHOAL_CLUSTER_TOKEN"
            ) from None
        self._options, self._new_planner, self._min_nodes = options, new_planner, min_nodes
        self._own_id = ray.get_runtime_context().get_node_id()
        # The key for the stages' connections. Nodes get it through Ray, which requires the token. Unlike a token that a
        # person chose, it can't be guessed from a proof, and it is useless after the head restarts.
        self._credentials = Credentials(secrets.token_bytes(32), tls_files())
        self._members: dict[str, Member] = {}  # by Ray's id
        self._survey = LinkSurvey(self._wake)
        self._deployments: list[Deployment] = []
        self._newest_chain_id = 0
        self._has_min_nodes, self._woken, self._closed = threading.Event(), threading.Event(), False
        self._thread = threading.Thread(target=self._monitor, name="shoal-cluster", daemon=True)
        self._thread.start()

    def nodes(self) -> list[NodeStatus]:
        return [member.report.status for member in self._live_members() if member.report]

    def status(self) -> ClusterStatus:
        members = self._live_members()
        nodes = [member.report.status for member in members if member.report]
        placements = [placement for each in self._deployments[:] if (placement := each.placement)]
        return ClusterStatus(nodes, self._survey.status(members), placements)

    def deploy(self, name: str, model: Model, sizing: Sizing) -> tuple[ClusterExecutors, Capacity, str]:
        """Block until `min_nodes` have joined and the model is loaded. The string describes the placement."""
        files = SourceFiles.of(name, model)
        if not self._has_min_nodes.wait(0) and self._min_nodes > 1:
            log.info("waiting for %d nodes, this one included", self._min_nodes)
        self._has_min_nodes.wait()
        deployment = Deployment(files, model, sizing, self._new_planner(model, sizing), self._new_chain_id, self._wake)
        self._deployments.append(deployment)
        self._wake()
        try:
            capacity = deployment.started.result()
        except BaseException:
            deployment.close()
            raise
        return deployment, capacity, deployment.description

    def close(self) -> None:
        self._closed = True
        self._wake()
        self._thread.join(5)
        ray.shutdown()

    def _wake(self, *_: object) -> None:
        self._woken.set()

    def _new_chain_id(self) -> int:
        self._newest_chain_id += 1
        return self._newest_chain_id

    def _live_chains(self) -> LiveChains:
        return LiveChains(frozenset(c.id for each in self._deployments[:] for c in each.chains), self._newest_chain_id)

    def _live_members(self) -> list[Member]:
        return sorted(
            (member for member in list(self._members.values()) if member.is_live),
            key=lambda m: (not m.is_head, m.address),
        )

    def _monitor(self) -> None:
        listed_at = 0.0
        while not self._closed:
            self._woken.clear()
            list_seconds = _LIST_SECONDS if self._has_min_nodes.is_set() else _FORMING_SECONDS
            try:
                if time.monotonic() - listed_at >= list_seconds:
                    listed_at = time.monotonic()
                    self._list_nodes()
                live_chains = self._live_chains()
                for member in self._members.values():
                    member.poll(live_chains)
                self._reconcile()
            except Exception:
                log.exception("watching the cluster failed")
            self._woken.wait(min(REPORT_SECONDS, list_seconds))

    def _list_nodes(self) -> None:
        alive = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
        for id, member in list(self._members.items()):
            if id not in alive:
                member.mark_failed("it has left or can't be reached")
            pause = _RESTART_SECONDS if member.report else _UNUSABLE_SECONDS
            if member.failure and (id not in alive or time.monotonic() - member.failed_at > pause):
                del self._members[id]
        for id in alive.keys() - self._members.keys():
            head_options = self._options if id == self._own_id else None
            self._members[id] = Member(id, alive[id], head_options, self._credentials, self._wake)

    def _reconcile(self) -> None:
        live = self._survey.poll(self._live_members(), {member.id for member in self._members.values()})
        for deployment in [each for each in self._deployments[:] if each.closed]:
            self._deployments.remove(deployment)
            for chain in deployment.chains:
                chain.retire()
        if not (live and live[0].is_head):  # the head serves the weights, so nothing can be placed until it is back
            return
        if len(live) >= self._min_nodes:
            self._has_min_nodes.set()
        deployments, network = self._deployments[:], self._survey.network(live)
        for deployment in deployments:
            others = [each for each in deployments if each is not deployment]
            taken = {member: sum(each.reserved_bytes(member) for each in others) for member in live}
            deployment.reconcile(taken, network, self._live_chains)
