"""What a worker has to train on."""

from dataclasses import dataclass

import sqlalchemy as sa

from onnxfit.children import Limits, run_task
from onnxfit.cores import Cores
from onnxfit.errors import InvalidInput, listed
from onnxfit.settings import Settings
from onnxfit.store import Store, workers


@dataclass(frozen=True)
class Hardware:
    device: str  # what it was told to use: "auto", "cpu" or "cuda:N"
    devices: list[str]

    def satisfies(self) -> list[str]:
        """The values of a spec's `device` that it can run."""
        has_cuda = any(device.startswith("cuda") for device in self.devices)
        return ["auto", *self.devices, *(["cuda"] if has_cuda else [])]


def find_hardware(store: Store, settings: Settings) -> Hardware:
    return Hardware(settings.device, _devices(store, settings))


def share_of_cores(tx: sa.Connection, store: Store, worker_id: str, own: Cores) -> int:
    """Idle workers count too: the number changes how sums are rounded, and a job's result must not hang on the load."""
    # A worker that was killed stays listed for a while, and its successor must not take it for a rival.
    rivals = [cores for process, cores in workers.others(tx, worker_id) if store.scratch.is_in_use(process)]
    return own.share_beside(rivals)


def _devices(store: Store, settings: Settings) -> list[str]:
    if settings.device == "cpu":
        return ["cpu"]
    with store.scratch.folder() as scratch:
        present: list[str] = run_task("onnxfit.tasks.devices", Limits.for_tasks(settings), scratch=scratch)
    if settings.device == "auto":
        return present
    if settings.device not in present:
        raise InvalidInput(f"This machine has no device {settings.device!r}. It has {listed(present)}.")
    return ["cpu", settings.device]
