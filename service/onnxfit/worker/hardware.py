"""What a worker has to train on."""

from dataclasses import dataclass

import sqlalchemy as sa

from onnxfit.children import Limits, run_task
from onnxfit.cores import Cores
from onnxfit.errors import InvalidInput, listed
from onnxfit.resources import Capacity
from onnxfit.settings import Settings
from onnxfit.spec import JobSpec
from onnxfit.store import Store, workers
from onnxfit.store.matching import replicas_device
from onnxfit.worker.cluster import Cluster

_REPLICAS_ANYWHERE = 4  # so that a spec can be tried on a small machine


@dataclass(frozen=True)
class Hardware:
    device: str  # what it was told to use: "auto", "cpu" or "cuda:N"
    own: Capacity
    cluster: Cluster | None = None  # it then runs all jobs with replicas

    @property
    def capacity(self) -> Capacity:
        return self.cluster.capacity_with(self.own.devices) if self.cluster else self.own

    def device_for(self, spec: JobSpec) -> str:
        """As an `Assignment` takes it."""
        if spec.replicas > 1:
            # A cluster may have shrunk since the claim, and a job that asks for GPUs must not get CPUs then.
            otherwise = "cuda" if spec.device == "cuda" else "cpu"
            return replicas_device(self.capacity, spec.device, spec.replicas) or otherwise
        return "cpu" if spec.device == "cpu" else self.device


def find_hardware(settings: Settings, cluster: Cluster | None = None) -> list[Hardware]:
    """One entry, or with `worker_per_gpu` one for each GPU."""
    gpus = [] if settings.device == "cpu" else _gpus(settings)
    if settings.device not in ("auto", "cpu", *gpus):
        raise InvalidInput(f"This machine has no device {settings.device!r}. It has {listed(['cpu', *gpus])}.")
    if settings.worker_per_gpu and settings.device != "auto":
        raise InvalidInput(
            f"--per-gpu starts workers on all GPUs, so it cannot go with the device {settings.device!r}."
        )
    if settings.worker_per_gpu and not gpus:
        raise InvalidInput("--per-gpu found no GPU. Check the driver, CUDA_VISIBLE_DEVICES and torch's CUDA build.")
    on_cpus = settings.max_replicas or max(Cores.of_this_process().share_beside([]), _REPLICAS_ANYWHERE)

    def hardware(device: str) -> Hardware:
        own = [each for each in gpus if device in ("auto", each)]
        return Hardware(device, Capacity(devices=["cpu", *own], cpu_replicas=on_cpus, cuda_replicas=len(own)), cluster)

    return list(map(hardware, gpus if settings.worker_per_gpu else [settings.device]))


def share_of_cores(tx: sa.Connection, store: Store, worker_id: str, own: Cores) -> int:
    """Idle workers count too: the number changes how sums are rounded, and a job's result must not hang on the load."""
    # A worker that was killed stays listed for a while, and its successor must not take it for a rival.
    neighbours = workers.on_machine(tx, own.machine, but=worker_id)
    return own.share_beside([cores for process, cores in neighbours if store.scratch.is_in_use(process)])


def _gpus(settings: Settings) -> list[str]:
    present: list[str] = run_task("onnxfit.tasks.devices", Limits.for_tasks(settings))
    return [each for each in present if each != "cpu"]
