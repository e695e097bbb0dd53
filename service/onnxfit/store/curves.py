"""Curves, as chunks of packed points: a job may have millions, and SQL's floats would not keep a NaN."""

from collections import defaultdict
from typing import Literal

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from onnxfit.messages import CurvePoints
from onnxfit.store.tables import curve_chunks as chunks

POINT = np.dtype([("epoch", "<i8"), ("step", "<i8"), ("value", "<f8")])
Points = NDArray[np.void]
# A chunk grows until it has this size, or a slow job would make a row of every point.
_FULL_BYTES = 512 * POINT.itemsize


def append(tx: sa.Connection, job_id: str, curve: CurvePoints) -> None:
    if not len(curve.step):
        return
    points = np.empty(len(curve.step), POINT)
    points["epoch"], points["step"], points["value"] = curve.epoch, curve.step, curve.value
    key = {"job_id": job_id, "per": curve.per, "name": curve.name.encode(errors="replace")}
    last = tx.execute(sa.select(chunks).filter_by(**key).order_by(chunks.c.seq.desc()).limit(1)).first()
    if last and len(last.points) < _FULL_BYTES:
        _rewrite(tx, last.seq, np.concatenate([np.frombuffer(last.points, POINT), points]))
    else:
        tx.execute(sa.insert(chunks).values(key | _packed(points)))


def read(
    tx: sa.Connection, job_id: str, per: Literal["epoch", "step"], after_step: int | None = None
) -> dict[str, Points]:
    after = -1 if after_step is None else after_step
    query = sa.select(chunks.c.name, chunks.c.points).where(
        chunks.c.job_id == job_id, chunks.c.per == per, chunks.c.last_step > after
    )
    packed: dict[str, bytearray] = defaultdict(bytearray)
    for name, points in tx.execute(query.order_by(chunks.c.name, chunks.c.seq)):
        packed[name.decode()] += points
    whole = {name: np.frombuffer(points, POINT) for name, points in packed.items()}
    return {name: points[np.searchsorted(points["step"], after, side="right") :] for name, points in whole.items()}


def drop_after(tx: sa.Connection, job_id: str, step: int) -> None:
    for chunk in tx.execute(sa.select(chunks).where(chunks.c.job_id == job_id, chunks.c.last_step > step)).all():
        points = np.frombuffer(chunk.points, POINT)
        kept = points[points["step"] <= step]
        if len(kept):
            _rewrite(tx, chunk.seq, kept)
        else:
            tx.execute(sa.delete(chunks).where(chunks.c.seq == chunk.seq))


def _rewrite(tx: sa.Connection, seq: int, points: Points) -> None:
    tx.execute(sa.update(chunks).where(chunks.c.seq == seq).values(_packed(points)))


def _packed(points: Points) -> dict[str, int | bytes]:
    return {"last_step": int(points["step"][-1]), "points": points.tobytes()}
