"""Matches jobs to the workers that can run them, and explains why a job waits if none can.

What a job needs is kept as text in its `wanted_device` column, so that a claim can use an index on it.
"""

import time
from collections.abc import Callable, Collection
from functools import cache

import sqlalchemy as sa

from onnxfit.errors import StorageFull, explain_unusable_gpus, listed
from onnxfit.schemas.descriptions import Notice
from onnxfit.schemas.resources import Capacity
from onnxfit.spec import JobSpec
from onnxfit.store.db.database import Now
from onnxfit.store.db.tables import workers

_TIMES, _ROOM = " x ", " with room "


def wanted_by(spec: JobSpec) -> str:
    """The job's `wanted_device`, as in `cpu` or `4 x cuda`. Jobs that want the same form one line in the queue."""
    if spec.replicas == 1:
        return spec.device
    return f"{spec.replicas}{_TIMES}{spec.device}"


def wanted_with_room(wanted: str, free_bytes: int, seconds: float) -> str:
    """Add a condition to a `wanted_device`: a worker must have `free_bytes`, until `seconds` have passed."""
    return f"{wanted}{_ROOM}{free_bytes} {time.time() + seconds:.0f}"


def without_room(wanted: str) -> str:
    """Undo `wanted_with_room`."""
    return wanted.partition(_ROOM)[0]


def why_set_aside(wanted: str) -> Notice | None:
    """The notice for a job that waits for disk space, or None for any other."""
    if _ROOM not in wanted:
        return None
    detail = "The disk lacks room for this job, so others go first. It goes on by itself once there is room."
    return Notice(code=StorageFull.code, detail=detail)


class Runnable:
    """The set of `wanted_device` values that a worker can serve. Free space is measured only if needed, and once."""

    def __init__(self, capacity: Capacity, free_bytes: Callable[[], int] = lambda: 0) -> None:
        self._capacity = capacity
        self._free_bytes = cache(free_bytes)

    def __contains__(self, wanted: object) -> bool:
        hardware, _, room = str(wanted).partition(_ROOM)
        if room:
            enough, until = map(int, room.split())
            if time.time() < until and self._free_bytes() < enough:
                return False
        replicas, _, device = hardware.rpartition(_TIMES)
        return can_run(self._capacity, device, int(replicas or 1))


def can_run(capacity: Capacity, device: str, replicas: int) -> bool:
    """Whether a worker with this capacity can run a job. A job that asks for `cuda` takes any `cuda:N`."""
    if replicas > 1:
        return replicas_device(capacity, device, replicas) is not None
    return device == "auto" or any(device in (name, name.partition(":")[0]) for name in capacity.devices)


def replicas_device(capacity: Capacity, device: str, replicas: int) -> str | None:
    """The kind of device that a job's replicas would get, or None if they do not fit.

    `auto` takes GPUs where there is one for each replica.
    """
    if device != "cpu" and replicas <= capacity.cuda_replicas:
        return "cuda"
    if device != "cuda" and replicas <= capacity.cpu_replicas:
        return "cpu"
    return None


_ON_OFFER = sa.select(workers.c.capacity).where(workers.c.expires_at >= Now()).distinct()


def on_offer(tx: sa.Connection) -> list[Capacity]:
    """The distinct capacities of the live workers, busy or not."""
    return [Capacity.model_validate_json(text) for text in tx.scalars(_ON_OFFER)]


def why_waiting(spec: JobSpec, offers: Collection[Capacity]) -> Notice | None:
    """Explain why no live worker can run a job. Returns None if it only waits for its turn."""
    if any(can_run(offer, spec.device, spec.replicas) for offer in offers):
        return None
    if not offers:
        return Notice(code="no_worker", detail="No worker is running. The job waits for one: start `onnxfit worker`.")
    if spec.replicas == 1:
        devices = listed(sorted({device for offer in offers for device in offer.devices}))
        detail = f"No worker has the device {spec.device!r}, so the job waits for one that does. They have {devices}."
    else:
        cpu = max(offer.cpu_replicas for offer in offers)
        cuda = max(offer.cuda_replicas for offer in offers)
        detail = (
            f"No worker can start {spec.replicas} replicas on the device {spec.device!r}, so the job waits for one "
            f"that can. The most on offer are {cpu} on CPUs (ONNXFIT_MAX_REPLICAS) and {cuda} on GPUs. To span "
            "machines, give a worker ONNXFIT_RAY_ADDRESS."
        )
    reasons: list[str] = []
    for offer in offers:
        reasons += explain_unusable_gpus(offer.unusable_for(spec.device))
    return Notice(code="no_suitable_worker", detail=" ".join([detail, *dict.fromkeys(reasons)]))
