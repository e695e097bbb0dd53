"""How Ray Train is set up to place the ranks. Its controller imports this too."""

import ipaddress
import logging
import os
import socket
from collections.abc import Callable
from typing import Any

import psutil
import ray
from fsspec.implementations.memory import MemoryFileSystem
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.train import FailureConfig, LoggingConfig, RunConfig, ScalingConfig, UserCallback
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.torch.config import _TorchBackend

from onnxfit.errors import first_line
from onnxfit.launchers.rank import backend_for
from onnxfit.launchers.ray.message_actor import Died
from onnxfit.processes.framing import packed
from onnxfit.training.team import PATIENCE

_VARIABLES = {
    "OPENBLAS_NUM_THREADS": "1",
    "ORT_DISABLE_TELEMETRY": "1",  # a node's start-up hooks may import onnxruntime before onnxfit
    "PYTHONSAFEPATH": "1",
    "PYTHONUNBUFFERED": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "TORCH_CPP_LOG_LEVEL": "ERROR",  # or it warns of every address that has no name
}


def needs_of_a_rank(device: str) -> dict[str, int]:
    return {"CPU": 1} if device == "cpu" else {"CPU": 1, "GPU": 1}


def run_ranks(be_a_rank: Callable[[], None], replicas: int, device: str, mailbox: Any) -> None:
    """Raises once a rank has died, or if they cannot be started."""
    run_config = RunConfig(
        name="onnxfit",
        storage_path="/unused",  # checkpoints go to the supervisor
        storage_filesystem=PyFileSystem(FSSpecHandler(MemoryFileSystem())),
        # The queue retries, from the job's checkpoint.
        failure_config=FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0),
        callbacks=[_TellOfDeaths(mailbox)],
        worker_runtime_env={"env_vars": _VARIABLES},
        logging_config=LoggingConfig(log_level="CRITICAL"),  # the job says it more clearly
    )
    scaling = ScalingConfig(num_workers=replicas, use_gpu=device != "cpu", resources_per_worker=needs_of_a_rank(device))
    torch_config = _Config(backend=backend_for(device), timeout_s=int(PATIENCE.total_seconds()))
    _Trainer(be_a_rank, torch_config=torch_config, scaling_config=scaling, run_config=run_config).fit()


class _Trainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        """Without the cleaner: it outlives a driver for good unless the dashboard runs, and Ray frees all anyway."""
        usual = super()._create_default_callbacks()
        return [each for each in usual if type(each).__name__ != "PlacementGroupCleanerCallback"]


class _TellOfDeaths(UserCallback):
    """`fit` raises only after it has waited for the other ranks to leave their process group."""

    def __init__(self, mailbox: Any) -> None:
        self._mailbox = mailbox

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        for rank, error in worker_exceptions.items():
            self._mailbox.post.remote(rank, packed(Died(cause_of(getattr(error, "health_check_failure", error)))))


def cause_of(error: BaseException) -> str:
    """Ray's errors for a death begin with pages of ids."""
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return "was killed by Ray, as its node ran short of memory."
    if isinstance(error, ray.exceptions.RayActorError):
        if "node has died" in str(error) or "node was terminated" in str(error):
            return "was lost together with its node."
        return "died or became unreachable. A replica that is killed has often run its machine out of memory."
    return f"failed ({first_line(error)}). Every node needs the same onnxfit as the worker."


class _Config(TorchConfig):
    @property
    def backend_cls(self) -> type[_TorchBackend]:
        return _Backend


class _Backend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        worker_group.execute(lambda: logging.getLogger("ray.train").setLevel(logging.WARNING))
        worker_group.execute(_use_the_network_of_ray)
        super().on_start(worker_group, backend_config)


def _use_the_network_of_ray() -> None:
    """gloo would take the address of the host's name, which is often on loopback."""
    if interface := interface_with(ray.util.get_node_ip_address()):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def interface_with(address: str) -> str | None:
    wanted = ipaddress.ip_address(socket.getaddrinfo(address, None)[0][4][0])
    for name, entries in psutil.net_if_addrs().items():
        owns = [ipaddress.ip_address(each.address) for each in entries if each.family.name.startswith("AF_INET")]
        if any(own == wanted or (own.is_loopback and wanted.is_loopback) for own in owns):
            return name
    return None
