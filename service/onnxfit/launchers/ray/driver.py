"""The job's process as Ray's driver. It starts the ranks, sends them the job's files, and collects their messages."""

import hashlib
import socket
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any
from uuid import uuid4

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from onnxfit.errors import ClusterUnavailable, StorageFull, TaskDied, TrainingFailed, first_line
from onnxfit.launchers.ray.cluster import RayConnection
from onnxfit.launchers.ray.files import chunks_of, file_of, with_file
from onnxfit.launchers.ray.rank import RankActor, RankPlace
from onnxfit.launchers.relay import Message
from onnxfit.processes.inside import Raised, Returned
from onnxfit.schemas.job_protocol import Assignment, Report
from onnxfit.system import liveness
from onnxfit.system.model_limits import granted_limits

_POLL_SECONDS = 0.1
_SECONDS_BEFORE_BUSY = 5  # the last job's replicas take a moment to leave
_RANK_VARIABLES = {
    "OPENBLAS_NUM_THREADS": "1",
    "ORT_DISABLE_TELEMETRY": "1",  # a node's start-up hooks may import onnxruntime before onnxfit
    "PYTHONSAFEPATH": "1",
    "PYTHONUNBUFFERED": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "TORCH_CPP_LOG_LEVEL": "ERROR",  # or it warns of every address that has no name
}


class RayRanks:
    """A job's ranks on a Ray cluster. `assignment.device` is `cpu`, or `cuda` for one GPU each.

    Creating it starts them. That raises `liveness.Stopped` if the job is asked to stop meanwhile.
    """

    seconds_to_notice_a_death = 60.0  # Ray takes long to give up on a node

    def __init__(
        self, cluster: RayConnection, assignment: Assignment, scratch: Path, should_stop: Callable[[], bool]
    ) -> None:
        self._cluster, self._assignment, self._scratch, self._should_stop = cluster, assignment, scratch, should_stop
        self._names = [f"Replica {rank}" for rank in range(assignment.spec.replicas)]
        self._stop_sent = self._has_trained = False

        gpus = 0 if assignment.device == "cpu" else 1
        bundles = self._reserve(gpus)
        self._require_same_code(bundles)
        actor_class: Any = ray.remote(RankActor)
        # Three calls run at once: `run`, `next_message` and `request_stop`.
        self._actors = [actor_class.options(num_gpus=gpus, max_concurrency=3, **bundle).remote() for bundle in bundles]
        places = self._wait([actor.set_up.remote(rank, granted_limits()) for rank, actor in enumerate(self._actors)])
        self._start_training(places)
        self._next_messages = [actor.next_message.remote() for actor in self._actors]

    def receive(self) -> Iterator[tuple[int, Message]]:
        if self._stop_sent and not self._has_trained:
            yield 0, Returned(None)  # there is nothing to save yet
        ray.wait(self._next_messages, timeout=_POLL_SECONDS)
        ready, _ = ray.wait(self._next_messages, num_returns=len(self._actors), timeout=0)  # so that no rank starves
        for rank in map(self._next_messages.index, ready):
            message = self._result(rank, self._next_messages[rank])
            self._next_messages[rank] = self._actors[rank].next_message.remote()
            incoming = self._scratch / f"from-{rank}"
            if isinstance(message, bytes):
                with incoming.open("ab") as file:
                    file.write(message)
                liveness.tick()
                continue
            if file_of(message):
                message = with_file(message, incoming.rename(self._scratch / uuid4().hex))
            if isinstance(message, Report) and message.progress is not None:
                self._has_trained = True
            if isinstance(message, Raised) and message.code == StorageFull.code:
                print(f"{self._names[rank]} has no room in its temporary folder.")
            yield rank, message

    def request_stop(self) -> None:
        if not self._stop_sent:
            self._stop_sent = True
            for actor in self._actors:
                actor.request_stop.remote()

    def _reserve(self, gpus: int) -> list[dict[str, Any]]:
        """Wait until the cluster has room for all ranks. Returns, by rank, the options that run a call in its place."""
        replicas = self._assignment.spec.replicas
        group = ray.util.placement_group([{"CPU": 1, "GPU": gpus}] * replicas, strategy="PACK")
        for seconds in count(1):
            if group.wait(1):
                break
            self._raise_if_stopped_or_shrunk()
            liveness.tick()  # waiting for a turn is no hang
            if seconds == _SECONDS_BEFORE_BUSY:
                print(f"{self._cluster.name} is busy. The job waits until it has room for {replicas} replicas.")
        shared = {"num_cpus": 1, "runtime_env": {"env_vars": _RANK_VARIABLES}}
        strategies = [PlacementGroupSchedulingStrategy(group, rank) for rank in range(replicas)]
        return [{**shared, "scheduling_strategy": strategy} for strategy in strategies]

    def _require_same_code(self, bundles: list[dict[str, Any]]) -> None:
        """Compare each node's onnxfit with ours. Pickles name modules and fields, so an equal version is not enough."""

        def host_and_code() -> tuple[str, str]:
            """Ray sends a nested function by value, so it runs whatever the node has. It may call nothing of ours."""
            try:
                import onnxfit
            except ImportError:
                return socket.gethostname(), "no onnxfit"
            package, digest = Path(onnxfit.__file__).parent, hashlib.sha256()
            for path in sorted(package.rglob("*.py")):
                if not path.is_relative_to(package / "migrations"):  # a wheel has them there, and a checkout does not
                    digest.update(bytes(path.relative_to(package)) + path.read_bytes())
            return socket.gethostname(), f"onnxfit {onnxfit.__version__} (source {digest.hexdigest()[:12]})"

        calls = [ray.remote(host_and_code).options(**bundle).remote() for bundle in bundles]
        _, ours = host_and_code()
        for rank, (host, theirs) in enumerate(self._wait(calls)):
            if theirs != ours:
                raise TrainingFailed(
                    f"The Ray node {host} has {theirs}, and the worker has {ours}. Install the same on both."
                )
            self._names[rank] += f" on {host}"

    def _start_training(self, places: list[RankPlace]) -> None:
        """Send the job's files to each node, and then have each rank run the job on its node's copies."""
        assignment = self._assignment
        # Each file is sent once, since equal paths tell the planner of equal content. A node's ranks share one copy.
        paths = sorted({*assignment.files.values(), *filter(None, [assignment.checkpoint])})
        receivers = {place.node_id: rank for rank, place in enumerate(places)}
        ranks = list(receivers.values())
        for number, path in enumerate(paths):
            for chunk in map(ray.put, chunks_of(path)):
                self._wait([self._actors[rank].write_input.remote(str(number), chunk) for rank in ranks], ranks)

        (rendezvous,) = self._wait([self._actors[0].host_rendezvous.remote()])
        for actor, place in zip(self._actors, places, strict=True):
            copies = {path: places[receivers[place.node_id]].inputs / str(number) for number, path in enumerate(paths)}
            files = {key: copies[path] for key, path in assignment.files.items()}
            checkpoint = assignment.checkpoint and copies[assignment.checkpoint]
            device, visible_gpus = device_of(place, places)
            # A rank reserves one CPU, so it has one thread on every attempt, wherever it lands.
            own = replace(assignment, files=files, checkpoint=checkpoint, device=device, threads=1)
            actor.run.remote(own, visible_gpus, rendezvous)

    def _wait(self, calls: list[Any], ranks: list[int] | None = None) -> list[Any]:
        """Wait for calls that start the job, and return their results. They went to `ranks`, or else to 0, 1, ..."""
        while ray.wait(calls, num_returns=len(calls), timeout=1)[1]:
            self._raise_if_stopped_or_shrunk()
        if self._should_stop():
            raise liveness.Stopped
        liveness.tick()
        return list(map(self._result, ranks or count(), calls))

    def _raise_if_stopped_or_shrunk(self) -> None:
        if self._should_stop():
            raise liveness.Stopped
        size, replicas = self._cluster.size(), self._assignment.spec.replicas
        most = size.on_cpus if self._assignment.device == "cpu" else size.on_gpus
        if most < replicas:
            raise ClusterUnavailable(
                f"{self._cluster.name} has shrunk, and holds only {most} of the {replicas} replicas."
            )

    def _result(self, rank: int, call: Any) -> Any:
        """What a call has returned. Raises the rank's own error, or `TaskDied` if the rank is gone."""
        try:
            return ray.get(call)
        except ray.exceptions.RayTaskError as error:
            print(f"{self._names[rank]} failed: {first_line(error.cause)}")
            raise error.cause from error
        except ray.exceptions.RayError as error:
            raise TaskDied(f"{self._names[rank]} {_cause_of_death(error)}") from error


def device_of(own: RankPlace, places: list[RankPlace]) -> tuple[str, list[str]]:
    """A rank's torch device, and the GPUs that it must see: all the job's on its node, for NCCL to link directly."""
    if not own.gpu_ids:
        return "cpu", []
    visible = sorted(place.gpu_ids[0] for place in places if place.node_id == own.node_id)
    return f"cuda:{visible.index(own.gpu_ids[0])}", visible


def _cause_of_death(error: Exception) -> str:
    """Say in a sentence what Ray's error says after pages of ids."""
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return "was killed by Ray, as its node ran short of memory."
    is_answer_lost = isinstance(error, ray.exceptions.ObjectLostError)  # it lay in that node's memory
    if is_answer_lost or "node has died" in str(error) or "node was terminated" in str(error):
        return "was lost together with its node."
    if isinstance(error, ray.exceptions.RayActorError) and not error.actor_init_failed:
        return "died or became unreachable. A replica that is killed has often run its machine out of memory."
    print(error, file=sys.stderr)
    return "could not start. The job's log has the cause. Every node needs the same packages as the worker."
