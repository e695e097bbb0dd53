"""The supervisor's child as Ray's driver: it has the ranks placed, serves them the job's files, and takes theirs."""

import math
import pickle
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn
from uuid import uuid4

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import onnxfit
from onnxfit.errors import ClusterAway, OnnxfitError, ReplicaLost, TaskDied, first_line
from onnxfit.launchers.ray import parcels, placement
from onnxfit.launchers.ray.cluster import RayHead
from onnxfit.launchers.ray.message_actor import CHUNK_BYTES, Arrived, Chunk, Died, Mailbox, Wanted
from onnxfit.launchers.ray.rank import Order, Rank
from onnxfit.launchers.relay import Message
from onnxfit.processes.inside import Raised, Returned
from onnxfit.schemas.job_protocol import Assignment, Report
from onnxfit.system import liveness, model_limits

_MOMENT_SECONDS = 0.1
_SECONDS_BETWEEN_LOOKS = 1
_SECONDS_WORTH_TELLING = 5  # the last job's replicas take a moment to leave
_SECONDS_FOR_A_CAUSE = 60  # Ray takes long to give up on a node


class RayRanks:
    def __init__(self, head: RayHead, assignment: Assignment, scratch: Path) -> None:
        """`assignment.device` is `cpu`, or `cuda` for one GPU each."""
        self._head, self._scratch = head, scratch
        # A rank reserves one CPU, so this is the same on every attempt, wherever it lands.
        self._assignment = replace(assignment, threads=1)
        self._files = parcels.files_of(assignment)
        self._hosts: dict[int, str] = {}
        self._should_stop = self._has_trained = False
        self._lost: tuple[int, Raised] | None = None
        self._give_up_at = math.inf
        self._require_large_enough()
        head.join(scratch)
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._mailbox: Any = ray.remote(Mailbox).options(num_cpus=0, scheduling_strategy=here).remote()
        self._collecting = self._mailbox.collect.remote(_MOMENT_SECONDS, False)
        self._launch: Future[None] = Future()
        threading.Thread(target=self._run_launcher, name="launcher", daemon=True).start()

    def receive(self) -> Iterator[tuple[int, Message]]:
        if self._should_stop and not self._has_trained:
            yield 0, Returned(None)  # there is nothing to save yet
        has_ended, letters = self._launch.done(), self._collect()
        for rank, letter in letters:
            liveness.tick()
            if message := self._open(rank, pickle.loads(letter)):
                self._has_trained |= isinstance(message, Report) and message.progress is not None
                yield rank, message
        if has_ended and not letters:
            self._explain_end()
        if self._lost and time.monotonic() > self._give_up_at:
            yield self._lost

    def request_stop(self) -> None:
        self._should_stop = True

    def _collect(self) -> list[tuple[int, bytes]]:
        try:
            letters = ray.get(self._collecting, timeout=2 * _MOMENT_SECONDS)
        except ray.exceptions.GetTimeoutError:
            return []
        except ray.exceptions.RayError as error:
            raise TaskDied(f"The actor that carries the replicas' messages {placement.cause_of(error)}") from error
        self._collecting = self._mailbox.collect.remote(_MOMENT_SECONDS, self._should_stop)
        return letters

    def _open(self, rank: int, letter: Message | Arrived | Wanted | Chunk | Died) -> Message | None:
        incoming = self._scratch / f"from-{rank}"
        match letter:
            case Arrived(host):
                self._hosts[rank] = host
            case Wanted(number, offset):
                with self._files[number].open("rb") as file:
                    file.seek(offset)
                    self._mailbox.answer.remote(rank, file.read(CHUNK_BYTES))
            case Chunk(content):
                with incoming.open("ab") as growing:
                    growing.write(content)
            case Died(cause):
                where = f" on {self._hosts[rank]}" if rank in self._hosts else ""
                raise TaskDied(f"Replica {rank}{where} {cause}")
            case Raised(code=ReplicaLost.code):
                self._lost, self._give_up_at = (rank, letter), time.monotonic() + _SECONDS_FOR_A_CAUSE
            case _ if parcels.file_of(letter):
                return parcels.with_file(letter, incoming.rename(self._scratch / uuid4().hex))
            case _:
                return letter
        return None

    def _run_launcher(self) -> None:
        assignment = self._assignment
        order = Order(assignment, model_limits.granted_limits(), self._mailbox, onnxfit.__version__)
        try:
            self._wait_for_room()
            placement.run_ranks(lambda: Rank(order).live(), assignment.spec.replicas, assignment.device, self._mailbox)
            self._launch.set_result(None)
        except Exception as error:
            self._launch.set_exception(error)

    def _wait_for_room(self) -> None:
        replicas, needs = self._assignment.spec.replicas, placement.needs_of_a_rank(self._assignment.device)
        tell_at = time.monotonic() + _SECONDS_WORTH_TELLING
        while min(ray.available_resources().get(name, 0) / count for name, count in needs.items()) < replicas:
            self._require_large_enough()
            if time.monotonic() > tell_at:
                tell_at = math.inf
                print(f"{self._head.name} is busy. The job waits until it has room for {replicas} replicas.")
            liveness.tick()
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def _require_large_enough(self) -> None:
        size, replicas = self._head.size(), self._assignment.spec.replicas
        if (most := size.on_cpus if self._assignment.device == "cpu" else size.on_gpus) < replicas:
            raise ClusterAway(f"{self._head.name} has shrunk, and holds only {most} of the {replicas} replicas.")

    def _explain_end(self) -> NoReturn:
        error = self._launch.exception()
        if isinstance(error, OnnxfitError):
            raise error
        error = getattr(error, "controller_failure", error)
        if type(error).__name__ in ("WorkerGroupStartupTimeoutError", "InsufficientClusterResourcesError"):
            raise ClusterAway(f"{self._head.name} found no room for the replicas after all.")
        print(error, file=sys.stderr)
        cause = first_line(error) if error else "it gave no reason"
        raise TaskDied(f"Ray Train could not run the replicas ({cause}). Every node needs the same onnxfit.")
