"""Replicas on this machine, started by torch's launcher. They stay in this process's group, and so end with it."""

import logging
import multiprocessing.connection
import os
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from onnxfit.errors import ReplicaLost, TaskDied
from onnxfit.launchers.rank import init_process_group, set_up_process, train
from onnxfit.launchers.relay import Message
from onnxfit.processes import inside
from onnxfit.processes.child import cause_of_death
from onnxfit.processes.framing import Inbox
from onnxfit.schemas.job_protocol import Assignment
from onnxfit.system.model_limits import ModelLimits, granted_limits
from onnxfit.training.cuda.usable import find_gpus
from onnxfit.training.team import PATIENCE

_POLL_SECONDS = 0.05
_SECONDS_TO_DELIVER = 0.5  # for the channel's thread to write a last message


@dataclass(frozen=True)
class _RankArguments:
    """What torch's launcher passes to every rank."""

    assignment: Assignment
    scratch: Path
    model_limits: ModelLimits
    pipes: list[Connection]  # by rank


class LocalRanks:
    """A job's ranks as processes on this machine. `assignment.device` is `cpu`, or `cuda` for one GPU each."""

    seconds_to_notice_a_death = 3.0

    def __init__(self, assignment: Assignment, scratch: Path, start_method: str | None = None) -> None:
        replicas = assignment.spec.replicas
        on_cpu = assignment.device == "cpu"
        if start_method is None:
            start_method = "fork" if on_cpu else "spawn"  # forking is quick, but CUDA does not survive it
        _keep_off_the_network()
        if on_cpu:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # the job says it more clearly
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=replicas,
            run_id="onnxfit",
            rdzv_backend="c10d",
            rdzv_endpoint=str(scratch / "rendezvous"),
            rdzv_configs={"store_type": "file"},
            local_addr="127.0.0.1",
            logs_specs=DefaultLogsSpecs(str(scratch / "launcher")),
            max_restarts=0,  # the queue retries, from the job's checkpoint
            start_method=start_method,
        )
        pipes = [multiprocessing.Pipe(duplex=False) for _ in range(replicas)]
        self._pipes = [reading for reading, _ in pipes]
        self._inboxes = [Inbox(pipe.fileno()) for pipe in self._pipes]
        self._pids_to_stop: list[int] = []
        self._launch: Future[object] = Future()
        per_rank = replace(assignment, threads=max(1, assignment.threads // replicas))
        self._arguments = _RankArguments(per_rank, scratch, granted_limits(), [writing for _, writing in pipes])
        # In the main thread, the launcher would take over SIGTERM, and kill the ranks before their checkpoint.
        threading.Thread(target=self._run_launcher, args=(config,), name="launcher", daemon=True).start()

    def receive(self) -> Iterator[tuple[int, Message]]:
        ready = multiprocessing.connection.wait(self._pipes, _POLL_SECONDS)
        for rank, pipe in enumerate(self._pipes):
            if pipe not in ready:
                continue
            message = self._inboxes[rank].read()
            if isinstance(message, int):  # a rank sends its process id once it takes SIGTERM as a request to stop
                self._pids_to_stop.append(message)
            elif message:
                yield rank, message
        if not ready and self._launch.done():
            try:
                self._launch.result()
            except ChildFailedError as error:
                rank, failure = error.get_first_failure()
                raise TaskDied(f"Replica {rank} {cause_of_death(failure.exitcode)}") from None

    def request_stop(self) -> None:
        while self._pids_to_stop:
            with suppress(ProcessLookupError):
                os.kill(self._pids_to_stop.pop(), signal.SIGTERM)

    def _run_launcher(self, config: LaunchConfig) -> None:
        try:
            self._launch.set_result(elastic_launch(config, _run_rank)(self._arguments))
        except Exception as error:
            self._launch.set_exception(error)


def _keep_off_the_network() -> None:
    """Have the ranks meet through files and talk over loopback, since torch.distributed has no authentication."""
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    loopback = "lo0" if os.uname().sysname == "Darwin" else "lo"
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[variable] = loopback


def _run_rank(arguments: _RankArguments) -> None:
    """The whole life of a rank's process."""
    rank = int(os.environ["RANK"])
    assignment = arguments.assignment
    channel = inside.PipeChannel(arguments.pipes[rank])
    channel.open()
    signal.signal(signal.SIGTERM, lambda *_: channel.request_stop())
    channel.post(os.getpid())
    set_up_process(rank, assignment.threads, arguments.model_limits)
    if assignment.device != "cpu":
        gpus = find_gpus()  # if too few are usable by now, a rank gets one that is not, and says why
        assignment = replace(assignment, device=[*gpus.usable, *gpus.unusable][rank])
    store = dist.FileStore(str(arguments.scratch / "group"), assignment.spec.replicas)  # type: ignore[attr-defined]
    store.set_timeout(PATIENCE)
    init_process_group(assignment, rank, store)

    scratch = arguments.scratch / f"rank-{rank}"
    scratch.mkdir()
    outcome = train(assignment, channel, scratch)
    channel.post(outcome)
    if isinstance(outcome, inside.Raised) and outcome.code == ReplicaLost.code:
        time.sleep(_SECONDS_TO_DELIVER)
        os._exit(0)  # the launcher names the rank that died only once the others are gone
    threading.Event().wait()  # until the supervisor kills the process group
