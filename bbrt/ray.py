"""Hosts a program's nodes as Ray actors. Ray places them and carries their messages; docs/roles.md is the manual."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import logging
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any

from bbrt.errors import Error, InputError, RunError
from bbrt.roles.clock import SECOND, nanoseconds
from bbrt.roles.events import Failure, Message, Output
from bbrt.roles.node import Node
from bbrt.roles.roster import roster

MAX_PENDING_CALLS = 1024  # from one actor to another; further messages are lost
MAX_REPORTS = 4096  # outputs and failures that an actor keeps until they are fetched
RETRY_SECONDS = 0.1  # calls to an unavailable actor fail at once, so waiting for it without a pause would spin


def _ray() -> Any:
    try:
        import ray
    except ModuleNotFoundError as error:
        raise Error("bbrt.ray needs Ray: pip install 'bbrt[ray]'") from error
    return ray


@contextlib.contextmanager
def local_cluster(**options: Any) -> Iterator[None]:
    """A Ray cluster of this machine alone, on loopback, that contacts no other host. `options` go to `ray.init`."""
    from unittest import mock

    ray = _ray()
    # The second is Ray's switch for listening on loopback, on any system. Without it Ray looks for a public address.
    environment = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with mock.patch.dict(os.environ, environment), mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False):
        # Even with the dashboard and usage statistics off, Ray starts the dashboard's process, which asks the cloud
        # metadata addresses where it is running. No option prevents that, and actors do not need the process.
        with mock.patch("ray._private.node.Node.start_api_server"):
            options.setdefault("resources", {"TPU": 0})  # Ray asks those addresses about any TPU that it finds
            ray.init(address="local", include_dashboard=False, **options)
        try:
            yield
        finally:
            ray.shutdown()


class _Host:
    """An actor. Ray runs all its methods on one event loop, as it does the timers, so they never overlap."""

    async def build(self, part: Any, actors: dict[str, Any], arguments: dict[str, Any]) -> None:
        self._node, self._actors = Node(part, **arguments), actors
        self._reports: collections.deque[Output | Failure] = collections.deque(maxlen=MAX_REPORTS)
        self._report_count = 0
        self._reported = asyncio.Event()
        self._alarm: asyncio.TimerHandle | None = None

    async def call(self, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        result = getattr(self._node, method)(*arguments, **keywords)
        self._poll()
        return result

    async def start(self) -> None:
        self._poll()

    async def state(self) -> dict[str, Any]:
        return dict(self._node.state)

    async def wait(self, fetched: int) -> None:
        while self._report_count <= fetched:
            self._reported.clear()
            await self._reported.wait()

    async def take(self, fetched: int) -> tuple[int, list[Output | Failure]]:
        """How many reports there have been, and those after the first `fetched`. A lost answer thus loses none."""
        while len(self._reports) > self._report_count - fetched:
            self._reports.popleft()
        reports = list(self._reports)
        if dropped := self._report_count - fetched - len(reports):
            problem = f"{dropped:,} events were dropped, because an actor keeps only the last {MAX_REPORTS:,}"
            reports.insert(0, Failure(self._node.id, RunError(problem)))
        return self._report_count, reports

    def _poll(self) -> None:
        for event in self._node.poll(time.monotonic_ns()):
            if isinstance(event, Message):
                with contextlib.suppress(_ray().exceptions.PendingCallsLimitExceeded):
                    self._actors[event.to].call.remote("deliver", self._node.id, event.data)
                continue
            if isinstance(event, Failure):
                logging.getLogger("bbrt").warning("node %r: %s", event.node, event.error)
            self._reports.append(event)
            self._report_count += 1
            self._reported.set()
        if self._alarm:
            self._alarm.cancel()
        if (deadline := self._node.next_deadline()) is not None:
            self._alarm = asyncio.get_running_loop().call_later((deadline - time.monotonic_ns()) / SECOND, self._poll)


class _Unavailable(RunError):
    """Ray cannot reach an actor, but does not know it to be dead."""


def _result(id: str, reference: Any) -> Any:
    ray = _ray()
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        raise (error.cause if isinstance(error.cause, Error) else RunError(f"node {id!r}: {error}")) from None
    except ray.exceptions.ActorUnavailableError as error:
        raise _Unavailable(f"the actor of node {id!r} cannot be reached at present: {error}") from None
    except ray.exceptions.RayError as error:
        raise RunError(f"the actor of node {id!r} is gone: {error}") from None


class _Connection:
    """A deployment's hold on its cluster. Ray answers any call made without one by starting its default cluster."""

    def __init__(self) -> None:
        self._driver = _ray().get_runtime_context().get_worker_id()  # new with each `ray.init`
        self.is_stopped = False

    def has_cluster(self) -> bool:
        return _ray().is_initialized() and _ray().get_runtime_context().get_worker_id() == self._driver

    def require(self) -> None:
        if self.is_stopped:
            raise RunError("the deployment has been stopped")
        if not self.has_cluster():
            raise RunError("the deployment's Ray cluster has been shut down")

    def kill(self, actor: Any) -> None:
        if self.has_cluster():
            _ray().kill(actor)


class RemoteNode:
    """The methods of `Node` that its host does not call, on an actor. Each waits for its answer."""

    def __init__(self, id: str, actor: Any, connection: _Connection) -> None:
        self.id, self._actor, self._connection = id, actor, connection

    @property
    def actor(self) -> Any:
        self._connection.require()
        return self._actor

    def invoke(self, /, *positional: Any, **named: Any) -> int:
        return _result(self.id, self.actor.call.remote("invoke", *positional, **named))

    @property
    def state(self) -> dict[str, Any]:
        return _result(self.id, self.actor.state.remote())

    def snapshot(self) -> bytes:
        return _result(self.id, self.actor.call.remote("snapshot"))

    def restore(self, data: bytes) -> None:
        _result(self.id, self.actor.call.remote("restore", data))


class Deployment:
    """Made by `launch`. Leaving its `with` block stops the actors."""

    def __init__(self, actors: dict[str, Any], connection: _Connection, cleanup: contextlib.ExitStack) -> None:
        self.nodes = {id: RemoteNode(id, actor, connection) for id, actor in actors.items()}
        self._connection, self._cleanup = connection, cleanup
        self._fetched = dict.fromkeys(actors, 0)
        self._waits: dict[str, Any] = {}  # at most one call is parked on each actor, and later waits share it

    def __enter__(self) -> Deployment:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._connection.is_stopped = True
        self._waits.clear()
        self._cleanup.close()

    def events(self, timeout: float = 0) -> list[Output | Failure]:
        """The outputs and failures since the last call, after waiting up to `timeout` seconds for the first.

        A node whose actor has died is reported once, and leaves `nodes`.
        """
        deadline = time.monotonic_ns() + nanoseconds("timeout", timeout)
        while True:
            events, reached = self._take()
            seconds = (deadline - time.monotonic_ns()) / SECOND
            if events or not self.nodes or seconds <= 0:
                return events
            if len(reached) < len(self.nodes):
                time.sleep(min(seconds, RETRY_SECONDS))
            else:
                self._wait(seconds)

    def _take(self) -> tuple[list[Output | Failure], list[str]]:
        """The new events, and the nodes that answered."""
        self._connection.require()
        events: list[Output | Failure] = []
        reached = []
        for id, reference in [(id, node.actor.take.remote(self._fetched[id])) for id, node in self.nodes.items()]:
            try:
                self._fetched[id], reports = _result(id, reference)
            except _Unavailable:
                continue
            except RunError as error:
                events.append(Failure(id, error))
                del self.nodes[id]
            else:
                events += reports
                reached.append(id)
        return events, reached

    def _wait(self, seconds: float) -> None:
        self._connection.require()
        self._waits = waits = {
            id: self._waits.get(id) or node.actor.wait.remote(self._fetched[id]) for id, node in self.nodes.items()
        }
        _ray().wait(list(waits.values()), timeout=seconds)
        self._connection.require()
        _, parked = _ray().wait(list(waits.values()), num_returns=len(waits), timeout=0)
        unfinished = set(parked)
        self._waits = {id: reference for id, reference in waits.items() if reference in unfinished}


def launch(
    parts: Mapping[str, Any],
    replicas: Mapping[str, int] | None = None,
    bind: Mapping[str, Any] | None = None,
    actor_options: Mapping[str, Mapping[str, Any]] | None = None,
    **node_options: Any,
) -> Deployment:
    """Starts an actor for each node, on the cluster that `ray.init` joined, or else on a `local_cluster` of its own.

    `replicas` and `bind` are by role, as for `Simulation.of`. So is `actor_options`, which is for Ray.
    `node_options` go to every `Node`.
    """
    ray, nodes, actor_options = _ray(), roster(parts, replicas, bind), actor_options or {}
    if unknown := [role for role in actor_options if role not in parts]:
        raise InputError(f"actor_options is a dict by role, and the roles are {list(parts)}; found {unknown}")
    with contextlib.ExitStack() as cleanup:
        if not ray.is_initialized():
            cleanup.enter_context(local_cluster())
        connection = _Connection()
        host, actors, stored = ray.remote(_Host), {}, {}
        for node in nodes:
            role = node["part"].role
            if role not in stored:
                stored[role] = ray.put(node["part"])
            options = {"max_pending_calls": MAX_PENDING_CALLS, **actor_options.get(role, {})}
            actors[node["id"]] = host.options(**options).remote()
            cleanup.callback(connection.kill, actors[node["id"]])
        built = {}
        for node in nodes:
            part, peers = (
                stored[node.pop("part").role],
                {id: actors[id] for ids in node["peers"].values() for id in ids},
            )
            built[node["id"]] = actors[node["id"]].build.remote(part, peers, node | node_options)
        for id, reference in built.items():
            _result(id, reference)
        for id, reference in [(id, actor.start.remote()) for id, actor in actors.items()]:
            _result(id, reference)
        return Deployment(actors, connection, cleanup.pop_all())
