"""Which workers can run which jobs, and why a job waits if none can."""

import time
from collections.abc import Callable, Collection
from functools import cache

import sqlalchemy as sa

from onnxfit.errors import StorageFull, about_unusable, listed
from onnxfit.schemas.descriptions import Notice
from onnxfit.schemas.resources import Capacity
from onnxfit.spec import JobSpec
from onnxfit.store.db.database import Now
from onnxfit.store.db.tables import workers

_TIMES, _ROOM = " x ", " with room "


def wanted_by(spec: JobSpec) -> str:
    """As in `cpu` or `4 x cuda`. The jobs that want the same form one line in the queue."""
    return spec.device if spec.replicas == 1 else f"{spec.replicas}{_TIMES}{spec.device}"


def wanted_with_room(wanted: str, free_bytes: int, seconds: float) -> str:
    """For a job that steps aside, until a worker has so much room or the time has passed."""
    return f"{wanted}{_ROOM}{free_bytes} {time.time() + seconds:.0f}"


def without_room(wanted: str) -> str:
    return wanted.partition(_ROOM)[0]


def why_set_aside(wanted: str) -> Notice | None:
    detail = "The disk lacks room for this job, so others go first. It goes on by itself once there is room."
    return Notice(code=StorageFull.code, detail=detail) if _ROOM in wanted else None


class Runnable:
    """The values of `wanted_by` and `wanted_with_room` that a worker can serve."""

    def __init__(self, capacity: Capacity, free_bytes: Callable[[], int] = lambda: 0) -> None:
        self._capacity, self._free_bytes = capacity, cache(free_bytes)

    def __contains__(self, wanted: object) -> bool:
        hardware, _, room = str(wanted).partition(_ROOM)
        if room:
            enough, until = map(int, room.split())
            if time.time() < until and self._free_bytes() < enough:
                return False
        replicas, _, device = hardware.rpartition(_TIMES)
        return can_run(self._capacity, device, int(replicas or 1))


def can_run(capacity: Capacity, device: str, replicas: int) -> bool:
    if replicas > 1:
        return replicas_device(capacity, device, replicas) is not None
    return device == "auto" or any(device in (each, each.partition(":")[0]) for each in capacity.devices)


def replicas_device(capacity: Capacity, device: str, replicas: int) -> str | None:
    """`auto` takes GPUs where there is one for each replica."""
    if device != "cpu" and replicas <= capacity.cuda_replicas:
        return "cuda"
    return "cpu" if device != "cuda" and replicas <= capacity.cpu_replicas else None


_ON_OFFER = sa.select(workers.c.capacity).where(workers.c.expires_at >= Now()).distinct()


def on_offer(tx: sa.Connection) -> list[Capacity]:
    """That of each kind of live worker, busy or not."""
    return [Capacity.model_validate_json(each) for each in tx.scalars(_ON_OFFER)]


def why_waiting(spec: JobSpec, offers: Collection[Capacity]) -> Notice | None:
    """None if it only waits for its turn."""
    if any(can_run(each, spec.device, spec.replicas) for each in offers):
        return None
    if not offers:
        return Notice(code="no_worker", detail="No worker is running. The job waits for one: start `onnxfit worker`.")
    if spec.replicas == 1:
        devices = listed(sorted({device for each in offers for device in each.devices}))
        detail = f"No worker has the device {spec.device!r}, so the job waits for one that does. They have {devices}."
    else:
        cpu, cuda = max(each.cpu_replicas for each in offers), max(each.cuda_replicas for each in offers)
        detail = (
            f"No worker can start {spec.replicas} replicas on the device {spec.device!r}, so the job waits for one "
            f"that can. The most on offer are {cpu} on CPUs (ONNXFIT_MAX_REPLICAS) and {cuda} on GPUs. To span "
            "machines, give a worker ONNXFIT_RAY_ADDRESS."
        )
    reasons = dict.fromkeys(sentence for each in offers for sentence in about_unusable(each.unusable_for(spec.device)))
    return Notice(code="no_suitable_worker", detail=" ".join([detail, *reasons]))
