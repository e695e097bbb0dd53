"""The curves that a resumed job takes over from the jobs before it.

They are read from those jobs for as long as these exist. A job that is deleted leaves a copy with each that went on
from it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from onnxfit.store.db.queries import not_found
from onnxfit.store.db.tables import job_inputs, jobs
from onnxfit.store.jobs import curves
from onnxfit.store.jobs.curves import Per, StoredCurve
from onnxfit.store.jobs.packing import Points

_COPIES: dict[Per, curves.Kind] = {"epoch": "earlier epoch", "step": "earlier step"}
_LINK = sa.select(*jobs.c["id", "spec", "checkpoint_progress"])


@dataclass(frozen=True)
class _Handover:
    """Where one job went on from another. The two steps differ if their epochs differ in length."""

    last_step: int  # of the earlier job, which the later one took over
    start_step: int  # the same moment, as the later job counts
    first_epoch: int | None = None  # of the later job, once it has a point

    def carry(self, points: Points, per: Per) -> Points:
        """The points that led to the later job, with their steps counted as that job counts them."""
        points = points[points["step"] <= self.last_step]
        if per == "epoch" and self.first_epoch is not None:
            points = points[points["epoch"] < self.first_epoch]  # the later job ends an epoch that was cut short
        if self.start_step == self.last_step:
            return points
        steps = points["step"] * self.start_step // self.last_step
        steps_before = (points["step"] - 1) * self.start_step // self.last_step
        points["step"] = steps
        return points[steps > steps_before]  # where several steps become one, only one of them stays


@dataclass(frozen=True)
class _Part:
    """One job's share of a curve, and each change of job since then."""

    curve: StoredCurve
    handovers: tuple[_Handover, ...] = ()


@dataclass(frozen=True)
class JoinedCurve:
    """A curve across jobs. Iterating gives its points in order, a chunk at a time."""

    per: Per
    parts: list[_Part]
    after_step: int = -1

    def __iter__(self) -> Iterator[Points]:
        for part in self.parts:
            for points in part.curve:
                for handover in part.handovers:
                    points = handover.carry(points, self.per)
                points = points[points["step"] > self.after_step]
                if len(points):
                    yield points


_Parts = dict[tuple[Per, str], list[_Part]]  # by the kind and the name of their curve, oldest first


def read_joined(
    tx: sa.Connection, job_id: str, per: Per, after_step: int | None = None, folder: Path | None = None
) -> dict[str, JoinedCurve]:
    """As `curves.read`, but each curve begins with the points of the jobs that this one went on from."""
    parts = _earlier_parts(tx, job_id, {"epoch", per}, folder)
    for name, curve in curves.read(tx, job_id, per, after_step, folder).items():
        parts.setdefault((per, name), []).append(_Part(curve))
    return _joined(parts, per, -1 if after_step is None else after_step)


def of_successors(tx: sa.Connection, job_id: str, folder: Path | None) -> dict[str, _Parts]:
    """Read what each job that went on from this one has taken over. Give it to `keep` once this one is deleted."""
    successors = tx.scalars(sa.select(job_inputs.c.job_id).filter_by(input_id=job_id)).all()
    return {id: _earlier_parts(tx, id, set(_COPIES), folder) for id in successors}


def keep(tx: sa.Connection, taken_over: dict[str, _Parts]) -> None:
    """Store each job's earlier curves with that job."""
    for job_id, parts in taken_over.items():
        for per, kind in _COPIES.items():
            for name, curve in _joined(parts, per).items():
                curves.add_copy(tx, job_id, kind, name, curve)


def _joined(parts: _Parts, per: Per, after_step: int = -1) -> dict[str, JoinedCurve]:
    """Curves that are left with no point are left out."""
    names = sorted(name for kind, name in parts if kind == per)
    joined = {name: JoinedCurve(per, parts[per, name], after_step) for name in names}
    return {name: curve for name, curve in joined.items() if next(iter(curve), None) is not None}


def _earlier_parts(tx: sa.Connection, job_id: str, pers: set[Per], folder: Path | None) -> _Parts:
    """`pers` must include epochs, which tell where jobs meet."""
    line = _line_to(tx, job_id)
    parts: _Parts = {}

    def add(id: str, per: Per, kind: curves.Kind) -> None:
        for name, curve in curves.read(tx, id, kind, None, folder).items():
            parts.setdefault((per, name), []).append(_Part(curve))

    for per in pers:
        add(line[0].id, per, _COPIES[per])
    for earlier, later in pairwise(line):
        for per in pers:
            add(earlier.id, per, per)
        handover = _handover(tx, earlier, later, parts)
        for key, of_one_curve in parts.items():
            parts[key] = [_Part(part.curve, (*part.handovers, handover)) for part in of_one_curve]
    return parts


def _line_to(tx: sa.Connection, job_id: str) -> list[sa.Row[Any]]:
    """From the oldest job that can still be reached by `resume_from`, to this one."""
    if not (row := tx.execute(_LINK.filter_by(id=job_id)).first()):
        raise not_found(jobs, job_id)
    line = []
    while row:
        line.append(row)
        resume_from = row.spec.get("resume_from")
        row = tx.execute(_LINK.filter_by(id=resume_from)).first() if resume_from else None
    return line[::-1]


def _handover(tx: sa.Connection, earlier: sa.Row[Any], later: sa.Row[Any], parts: _Parts) -> _Handover:
    """Find where the later job began. `parts` are all the curves before it."""
    checkpoint_step = earlier.checkpoint_progress["step"]
    if (first := curves.first_point(tx, later.id)) is not None:
        first_epoch, start_step = int(first["epoch"]), int(first["step"]) - 1
    elif later.checkpoint_progress:  # it was stopped before its first step
        first_epoch, start_step = later.checkpoint_progress["epoch"] + 1, later.checkpoint_progress["step"]
    else:
        return _Handover(checkpoint_step, checkpoint_step)
    if start_step == checkpoint_step:
        return _Handover(checkpoint_step, start_step, first_epoch)

    # With other rows or batches, only whole epochs carry over. A solver with other settings takes over none.
    last_step = 0
    for points in JoinedCurve("epoch", parts.get(("epoch", curves.TRAINING_LOSS), [])):
        last_step = int(points["step"][points["epoch"] < first_epoch].max(initial=last_step))
    if not last_step:
        return _Handover(0, 0)
    return _Handover(last_step, start_step, first_epoch)
