"""Replicas on this machine, by torch's own launcher. They stay in this process's group, and so end with it."""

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
from onnxfit.launchers.rank import backend_for, begin, train
from onnxfit.launchers.relay import Message
from onnxfit.processes import inside
from onnxfit.processes.child import cause_of_death
from onnxfit.processes.framing import Inbox
from onnxfit.schemas.job_protocol import Assignment
from onnxfit.system.model_limits import ModelLimits, granted_limits
from onnxfit.training.cuda.usable import find_gpus
from onnxfit.training.team import PATIENCE

_MOMENT_SECONDS = 0.05
_SECONDS_TO_DELIVER = 0.5


@dataclass(frozen=True)
class _Order:
    assignment: Assignment
    scratch: Path
    model_limits: ModelLimits
    pipes: list[Connection]  # by rank


class LocalRanks:
    def __init__(self, assignment: Assignment, scratch: Path, start_method: str | None = None) -> None:
        """`assignment.device` is `cpu`, or `cuda` for one GPU each. Forking is quick, but CUDA does not survive it."""
        replicas, on_cpu = assignment.spec.replicas, assignment.device == "cpu"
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
            start_method=start_method or ("fork" if on_cpu else "spawn"),
        )
        self._ours, theirs = zip(*(multiprocessing.Pipe(duplex=False) for _ in range(replicas)), strict=True)
        self._inboxes = [Inbox(pipe.fileno()) for pipe in self._ours]
        self._not_stopped: list[int] = []
        self._launch: Future[object] = Future()
        own = replace(assignment, threads=max(1, assignment.threads // replicas))
        self._order = _Order(own, scratch, granted_limits(), list(theirs))
        # In the main thread, the launcher would take over SIGTERM, and kill the ranks before their checkpoint.
        threading.Thread(target=self._run_launcher, args=(config,), name="launcher", daemon=True).start()

    def receive(self) -> Iterator[tuple[int, Message]]:
        ready = multiprocessing.connection.wait(self._ours, _MOMENT_SECONDS)
        for rank in (rank for rank, pipe in enumerate(self._ours) if pipe in ready):
            if isinstance(message := self._inboxes[rank].read(), int):
                self._not_stopped.append(message)
            elif message:
                yield rank, message
        if not ready and self._launch.done():
            try:
                self._launch.result()
            except ChildFailedError as error:
                rank, failure = error.get_first_failure()
                raise TaskDied(f"Replica {rank} {cause_of_death(failure.exitcode)}") from None

    def request_stop(self) -> None:
        while self._not_stopped:
            with suppress(ProcessLookupError):
                os.kill(self._not_stopped.pop(), signal.SIGTERM)

    def _run_launcher(self, config: LaunchConfig) -> None:
        try:
            self._launch.set_result(elastic_launch(config, _be_a_rank)(self._order))
        except Exception as error:
            self._launch.set_exception(error)


def _keep_off_the_network() -> None:
    """torch's stores and collectives have no authentication. So they meet through files, and talk over loopback."""
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    loopback = "lo0" if os.uname().sysname == "Darwin" else "lo"
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[variable] = loopback


def _be_a_rank(order: _Order) -> None:
    rank, assignment = int(os.environ["RANK"]), order.assignment
    channel = inside.PipeChannel(order.pipes[rank])
    signal.signal(signal.SIGTERM, lambda *_: channel.request_stop())
    channel.post(os.getpid())
    begin(rank, assignment.threads, order.model_limits)
    if assignment.device != "cpu":
        gpus = find_gpus()  # if too few are usable by now, a rank gets one that is not, and says why
        assignment = replace(assignment, device=[*gpus.usable, *gpus.unusable][rank])
    store = dist.FileStore(str(order.scratch / "group"), assignment.spec.replicas)  # type: ignore[attr-defined]
    store.set_timeout(PATIENCE)
    backend = backend_for(assignment.device)
    dist.init_process_group(backend, store=store, rank=rank, world_size=assignment.spec.replicas, timeout=PATIENCE)
    (scratch := order.scratch / f"rank-{rank}").mkdir()
    channel.post(outcome := train(assignment, channel, scratch))
    if isinstance(outcome, inside.Raised) and outcome.code == ReplicaLost.code:
        time.sleep(_SECONDS_TO_DELIVER)
        os._exit(0)  # the launcher names the rank that died only once the others are gone
    threading.Event().wait()
