"""The Ray actor that runs one rank on a node."""

import ipaddress
import multiprocessing
import os
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
import ray
import torch.distributed as dist

from onnxfit.errors import ReplicaLost, TaskDied, first_line
from onnxfit.launchers.rank import init_process_group, set_up_process, train
from onnxfit.launchers.ray.files import RankFolders, chunks_of, file_of
from onnxfit.launchers.relay import Message
from onnxfit.processes import usage
from onnxfit.processes.framing import Inbox
from onnxfit.processes.inside import PipeChannel, Raised, outcome_of
from onnxfit.schemas.job_protocol import Assignment, Report
from onnxfit.system import liveness
from onnxfit.system.model_limits import ModelLimits
from onnxfit.training.team import PATIENCE

_WATCH_SECONDS = 0.25
_LOG_DELAY_SECONDS = 1  # Ray forwards what a rank prints with a delay, and an error ends the job at once


@dataclass(frozen=True)
class RankPlace:
    """Where Ray has put a rank."""

    node_id: str
    gpu_ids: list[str]
    inputs: Path  # the folder into which `write_input` writes


class _ThrottledChannel(PipeChannel):
    """Holds a checkpoint back until the last has left, so that none pile up on a slow network."""

    def __init__(self, pipe: Connection) -> None:
        self.file_slot = threading.Semaphore()
        super().__init__(pipe)

    def send(self, report: Report) -> None:
        if report.checkpoint:
            self.file_slot.acquire()
        super().send(report)


class RankActor:
    """One rank. The driver calls its methods in this order, and the last two while `run` is still going."""

    def set_up(self, rank: int, model_limits: ModelLimits) -> RankPlace:
        self._rank = rank
        set_up_process(rank, 1, model_limits)
        self._folders = RankFolders()
        reading, writing = multiprocessing.Pipe(duplex=False)
        self._channel = _ThrottledChannel(writing)
        self._channel.open()
        self._outgoing = self._messages_and_chunks(reading)
        gpu_ids = [str(gpu_id) for gpu_id in ray.get_gpu_ids()]
        return RankPlace(ray.get_runtime_context().get_node_id(), gpu_ids, self._folders.inputs)

    def write_input(self, name: str, chunk: bytes) -> None:
        with (self._folders.inputs / name).open("ab") as file:
            file.write(chunk)

    def host_rendezvous(self) -> tuple[str, int]:
        """Start the store through which the ranks find each other, on a free port, and return its address."""
        host = ray.util.get_node_ip_address()
        self._store = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)  # type: ignore[attr-defined]
        return host, self._store.port

    def run(self, assignment: Assignment, visible_gpus: list[str], rendezvous: tuple[str, int]) -> None:
        """Join the other ranks and train. The result or the error is the last message."""
        threading.Thread(target=self._watch, args=(assignment.memory_bytes,), name="watch", daemon=True).start()
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible_gpus)  # CUDA reads it once, and has not started yet
        assignment = replace(assignment, cache_dir=self._folders.cache)
        joined = outcome_of(lambda: self._join_others(assignment, *rendezvous))
        outcome = joined if isinstance(joined, Raised) else train(assignment, self._channel, self._folders.work)
        if isinstance(outcome, Raised):
            time.sleep(_LOG_DELAY_SECONDS)
        self._channel.post(outcome)

    def next_message(self) -> Message | bytes:
        """Wait for the next message. One that hands over a file comes after that file's chunks."""
        return next(self._outgoing)

    def request_stop(self) -> None:
        self._channel.request_stop()

    def _join_others(self, assignment: Assignment, host: str, port: int) -> None:
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # as torch's own launcher does
        # gloo would listen on the address of the host's name, which is often on loopback.
        if interface := _interface_with(ray.util.get_node_ip_address()):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        try:
            store = dist.TCPStore(host, port, timeout=PATIENCE)  # type: ignore[attr-defined]
            init_process_group(assignment, self._rank, store)
        except RuntimeError as error:
            raise ReplicaLost(f"The replicas could not reach each other: {first_line(error)}") from error

    def _messages_and_chunks(self, pipe: Connection) -> Iterator[Message | bytes]:
        inbox = Inbox(pipe.fileno())
        while True:
            if message := inbox.read():
                if path := file_of(message):
                    yield from chunks_of(path)
                    path.unlink()
                    self._channel.file_slot.release()
                yield message

    def _watch(self, memory_bytes: int | None) -> None:
        """Do what the supervisor does on its own machine: enforce the memory limit, and count the compiler's work."""
        own, last_seconds = psutil.Process(), 0.0
        while True:
            subprocesses = usage.descendants_of(own)
            if (seconds := sum(map(usage.processor_seconds, subprocesses))) != last_seconds:
                last_seconds = seconds
                liveness.tick()
            try:
                if memory_bytes:
                    subject = f"Replica {self._rank}"
                    usage.require_memory_within(memory_bytes, [own, *subprocesses], subject, "ONNXFIT_JOB_MEMORY")
            except TaskDied as error:
                self._channel.post(Raised(TaskDied, error.detail, error.code))
                return
            time.sleep(_WATCH_SECONDS)


def _interface_with(address: str) -> str | None:
    """The name of the network interface that has this address."""
    wanted = ipaddress.ip_address(socket.getaddrinfo(address, None)[0][4][0])
    for name, entries in psutil.net_if_addrs().items():
        owns = [ipaddress.ip_address(entry.address) for entry in entries if entry.family.name.startswith("AF_INET")]
        if any(own == wanted or (own.is_loopback and wanted.is_loopback) for own in owns):
            return name
    return None
