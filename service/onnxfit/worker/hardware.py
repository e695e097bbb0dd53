"""Finds the devices and the cores that a worker trains on."""

import logging
from dataclasses import dataclass

import sqlalchemy as sa

from onnxfit.errors import InvalidInput, explain_unusable_gpus, listed
from onnxfit.processes.child import Limits, run_task
from onnxfit.schemas.descriptions import Notice
from onnxfit.schemas.job_protocol import Gpus
from onnxfit.schemas.resources import Capacity
from onnxfit.schemas.tasks import FindGpus
from onnxfit.settings import Settings
from onnxfit.spec import JobSpec
from onnxfit.store import Store
from onnxfit.store.jobs import workers
from onnxfit.store.jobs.matching import replicas_device
from onnxfit.system.cores import Cores
from onnxfit.worker.cluster import Cluster

log = logging.getLogger(__name__)

_REPLICAS_ANYWHERE = 4  # CPU replicas that even a small machine offers, so that a spec can be tried on it


@dataclass(frozen=True)
class Hardware:
    """What one worker trains on: its own machine's devices, and a Ray cluster if it has one."""

    device: str  # what it was told to use: "auto", "cpu" or "cuda:N"
    own: Capacity
    cluster: Cluster | None = None  # if there is one, it runs every job that has several replicas

    @property
    def capacity(self) -> Capacity:
        return self.cluster.capacity_with(self.own) if self.cluster else self.own

    def device_for(self, spec: JobSpec) -> str:
        """The device that the job trains on here, in the form that an `Assignment` takes."""
        if spec.replicas > 1:
            # A cluster may have shrunk since the claim, and a job that asks for GPUs must not get CPUs then.
            otherwise = "cuda" if spec.device == "cuda" else "cpu"
            return replicas_device(self.capacity, spec.device, spec.replicas) or otherwise
        return "cpu" if spec.device == "cpu" else self.device

    def warnings_for(self, spec: JobSpec) -> list[Notice]:
        """Warn if a job's replicas run on CPUs because this machine's GPUs are unusable.

        A job in one process warns by itself. Replicas on CPUs are shown no GPU, so they cannot.
        """
        if spec.replicas == 1 or spec.device != "auto" or self.cluster or self.device_for(spec) != "cpu":
            return []
        return Gpus(unusable=self.own.unusable_gpus).warnings_on_cpu()


def find_hardware(settings: Settings, cluster: Cluster | None = None) -> list[Hardware]:
    """Check the device settings against this machine. Returns one entry, or with `worker_per_gpu` one for each GPU."""
    detected = _gpus(settings)
    gpus = detected.usable
    unusable = {name: reason for name, reason in detected.unusable.items() if settings.device in ("auto", name)}
    if settings.device in unusable or (settings.worker_per_gpu and unusable and not gpus):
        raise InvalidInput(" ".join(explain_unusable_gpus(unusable)))
    if settings.device not in ("auto", "cpu", *gpus):
        raise InvalidInput(f"This machine has no device {settings.device!r}. It has {listed(['cpu', *gpus])}.")
    if settings.worker_per_gpu and settings.device != "auto":
        raise InvalidInput(
            f"--per-gpu starts workers on all GPUs, so it cannot go with the device {settings.device!r}."
        )
    if settings.worker_per_gpu and not gpus:
        raise InvalidInput("--per-gpu found no GPU. Check the driver, CUDA_VISIBLE_DEVICES and torch's CUDA build.")
    for sentence in explain_unusable_gpus(unusable):
        log.warning("%s Jobs run on %s", sentence, "the other GPUs" if gpus else "the CPU")
    on_cpus = settings.max_replicas or max(Cores.of_this_process().share_beside([]), _REPLICAS_ANYWHERE)

    def hardware(device: str) -> Hardware:
        own = [gpu for gpu in gpus if device in ("auto", gpu)]
        capacity = Capacity(devices=["cpu", *own], cpu_replicas=on_cpus, cuda_replicas=len(own), unusable_gpus=unusable)
        return Hardware(device, capacity, cluster)

    if settings.worker_per_gpu:
        return [hardware(gpu) for gpu in gpus]
    return [hardware(settings.device)]


def share_of_cores(tx: sa.Connection, store: Store, worker_id: str, own: Cores) -> int:
    """How many threads a worker gets, given the other workers on its machine.

    Idle workers count too: the thread count changes how sums are rounded, and a job's result must not depend on the
    load.
    """
    # A worker that was killed stays listed for a while, and must not take cores from its successor.
    neighbours = workers.on_machine(tx, own.machine, but=worker_id)
    return own.share_beside([cores for process, cores in neighbours if store.scratch.is_in_use(process)])


def _gpus(settings: Settings) -> Gpus:
    if settings.device == "cpu":
        return Gpus()
    return run_task(FindGpus(), Limits.for_tasks(settings))
