"""Joins a resumed job's curves to those of the jobs that it resumed from.

The earlier points are read from those jobs for as long as these exist. A job that is deleted leaves a copy with each
job that resumed from it.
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

_COPIES: dict[Per, curves.ChunkKind] = {"epoch": "earlier epoch", "step": "earlier step"}
_SELECT_JOB = sa.select(*jobs.c["id", "spec", "checkpoint_progress"])


@dataclass(frozen=True)
class _Handover:
    """The point at which one job resumed from another. The two steps differ if their epochs differ in length."""

    last_step: int  # the earlier job's last step that the later one builds on
    start_step: int  # the same moment, as the later job counts
    first_epoch: int | None = None  # of the later job, once it has a point

    def carry(self, points: Points, per: Per) -> Points:
        """Keep the points that led to the later job, and renumber their steps as that job counts them."""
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
class _Segment:
    """One job's part of a curve, and the handovers between that job and the latest."""

    curve: StoredCurve
    handovers: tuple[_Handover, ...] = ()


@dataclass(frozen=True)
class JoinedCurve:
    """A curve across jobs. Iterating gives its points in order, a chunk at a time."""

    per: Per
    segments: list[_Segment]
    after_step: int = -1

    def __iter__(self) -> Iterator[Points]:
        for segment in self.segments:
            for points in segment.curve:
                for handover in segment.handovers:
                    points = handover.carry(points, self.per)
                points = points[points["step"] > self.after_step]
                if len(points):
                    yield points


_SegmentsByCurve = dict[tuple[Per, str], list[_Segment]]  # by the kind and the name of their curve, oldest first


def read_joined(
    tx: sa.Connection, job_id: str, per: Per, after_step: int | None = None, folder: Path | None = None
) -> dict[str, JoinedCurve]:
    """Read a job's curves like `curves.read`, but each begins with the points of the jobs that it resumed from."""
    segments = _earlier_segments(tx, job_id, {"epoch", per}, folder)
    for name, curve in curves.read(tx, job_id, per, after_step, folder).items():
        segments.setdefault((per, name), []).append(_Segment(curve))
    return _joined(segments, per, -1 if after_step is None else after_step)


def of_successors(tx: sa.Connection, job_id: str, folder: Path | None) -> dict[str, _SegmentsByCurve]:
    """Read the earlier curves of each job that resumed from this one. Give them to `keep` once this one is deleted."""
    successors = tx.scalars(sa.select(job_inputs.c.job_id).filter_by(input_id=job_id)).all()
    return {id: _earlier_segments(tx, id, set(_COPIES), folder) for id in successors}


def keep(tx: sa.Connection, taken_over: dict[str, _SegmentsByCurve]) -> None:
    """Store each job's earlier curves with that job."""
    for job_id, segments in taken_over.items():
        for per, kind in _COPIES.items():
            for name, curve in _joined(segments, per).items():
                curves.add_copy(tx, job_id, kind, name, curve)


def _joined(segments: _SegmentsByCurve, per: Per, after_step: int = -1) -> dict[str, JoinedCurve]:
    """Join the segments of each curve. Curves that are left with no point are left out."""
    names = sorted(name for kind, name in segments if kind == per)
    joined = {name: JoinedCurve(per, segments[per, name], after_step) for name in names}
    return {name: curve for name, curve in joined.items() if next(iter(curve), None) is not None}


def _earlier_segments(tx: sa.Connection, job_id: str, pers: set[Per], folder: Path | None) -> _SegmentsByCurve:
    """Read the segments of all jobs before this one. `pers` must include epochs, which tell where jobs meet."""
    chain = _resume_chain(tx, job_id)
    segments: _SegmentsByCurve = {}

    def add(id: str, per: Per, kind: curves.ChunkKind) -> None:
        for name, curve in curves.read(tx, id, kind, None, folder).items():
            segments.setdefault((per, name), []).append(_Segment(curve))

    for per in pers:
        add(chain[0].id, per, _COPIES[per])
    for earlier, later in pairwise(chain):
        for per in pers:
            add(earlier.id, per, per)
        handover = _handover(tx, earlier, later, segments)
        for key, curve_segments in segments.items():
            segments[key] = [_Segment(segment.curve, (*segment.handovers, handover)) for segment in curve_segments]
    return segments


def _resume_chain(tx: sa.Connection, job_id: str) -> list[sa.Row[Any]]:
    """The jobs that lead to this one by `resume_from`, from the oldest that still exists to this one."""
    if not (row := tx.execute(_SELECT_JOB.filter_by(id=job_id)).first()):
        raise not_found(jobs, job_id)
    chain = []
    while row:
        chain.append(row)
        if not (resume_from := row.spec.get("resume_from")):
            break
        row = tx.execute(_SELECT_JOB.filter_by(id=resume_from)).first()
    return chain[::-1]


def _handover(tx: sa.Connection, earlier: sa.Row[Any], later: sa.Row[Any], segments: _SegmentsByCurve) -> _Handover:
    """Find where the later job began. `segments` are all the curves before it."""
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
    for points in JoinedCurve("epoch", segments.get(("epoch", curves.TRAINING_LOSS), [])):
        last_step = int(points["step"][points["epoch"] < first_epoch].max(initial=last_step))
    if not last_step:
        return _Handover(0, 0)
    return _Handover(last_step, start_step, first_epoch)
