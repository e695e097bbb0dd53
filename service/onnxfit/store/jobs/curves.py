"""Stores a job's curves as chunks of packed points.

A job may have many millions of points, and SQL's floats would not keep a NaN.
"""

import math
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

import numpy as np
import sqlalchemy as sa

from onnxfit.schemas.job_protocol import CurvePoints
from onnxfit.store.db.tables import curve_chunks as chunks
from onnxfit.store.jobs.packing import Points, pack, unpack

Per = Literal["epoch", "step"]
ChunkKind = Per | Literal["earlier epoch", "earlier step"]  # deleted jobs leave the latter two; see `earlier_curves`
TRAINING_LOSS = "train/loss"  # every job has it, per epoch and per step

_FEWEST_POINTS = 512  # a chunk grows until it has these, or a slow job would make a row of every point
_MOST_POINTS = 2**16
_MOST_BYTES_IN_MEMORY = 2**22  # for each read
_OF_CURVE: dict[str, sa.BindParameter[object]] = {name: sa.bindparam(name) for name in ("job_id", "per", "name")}
_LAST_CHUNK = sa.select(chunks).filter_by(**_OF_CURVE).order_by(chunks.c.seq.desc()).limit(1)


class _Spool:
    """A temporary file for the chunks of one read, so that all its curves take one open file. Threads may share it."""

    def __init__(self, folder: Path | None) -> None:
        place = str(folder) if folder else None
        self._file = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY, dir=place)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)  # it outlives the route, for as long as the client keeps reading

    def write(self, packed: bytes) -> tuple[int, int]:
        """Append a chunk. Returns its offset and its size."""
        return self._file.tell(), self._file.write(packed)

    def read(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)


class StoredCurve:
    """A copy of a curve's points after a step, still packed. Iterating gives them in order, a chunk at a time."""

    def __init__(self, after_step: int, spool: _Spool) -> None:
        self._after_step = after_step
        self._spool = spool
        self._spans: list[tuple[int, int]] = []
        self.most_points = 0  # an upper bound, since the first chunk may begin before the step

    def extend(self, packed: bytes, points: int) -> None:
        self._spans.append(self._spool.write(packed))
        self.most_points += points

    def __iter__(self) -> Iterator[Points]:
        for number, span in enumerate(self._spans):
            points = unpack(self._spool.read(*span))
            if number == 0:
                points = points[points["step"] > self._after_step]
            yield points


def append(tx: sa.Connection, job_id: str, curve: CurvePoints) -> None:
    """Add points to the end of a curve. A few points join its last chunk, if that is still small."""
    if not len(curve.step):
        return
    columns = [np.asarray(curve.epoch, np.int64), np.asarray(curve.step, np.int64), np.asarray(curve.value, np.float64)]
    key = {"job_id": job_id, "per": curve.per, "name": curve.name.encode(errors="replace")}
    if len(curve.step) < _FEWEST_POINTS:
        last = tx.execute(_LAST_CHUNK, key).first()
        if last and last.size < _FEWEST_POINTS:
            joined = [np.concatenate(pair) for pair in zip(_columns(unpack(last.points)), columns, strict=True)]
            _rewrite(tx, last.seq, joined)
            return
    chunk_count = math.ceil(len(curve.step) / _MOST_POINTS)
    parts = zip(*(np.array_split(column, chunk_count) for column in columns), strict=True)
    tx.execute(sa.insert(chunks), [key | _packed(list(part)) for part in parts])


def add_copy(tx: sa.Connection, job_id: str, kind: ChunkKind, name: str, curve: Iterable[Points]) -> None:
    """Store a whole curve, in the chunks that it comes in."""
    key = {"job_id": job_id, "per": kind, "name": name.encode()}
    for points in curve:
        tx.execute(sa.insert(chunks), key | _packed(_columns(points)))


def first_point(tx: sa.Connection, job_id: str) -> np.void | None:
    """The point of the first step that the job itself has taken."""
    query = sa.select(chunks.c.points).filter_by(job_id=job_id, per="step", name=TRAINING_LOSS.encode())
    packed = tx.scalar(query.order_by(chunks.c.seq).limit(1))
    return unpack(packed)[0] if packed else None


def read(
    tx: sa.Connection,
    job_id: str,
    per: ChunkKind,
    after_step: int | None = None,
    folder: Path | None = None,
) -> dict[str, StoredCurve]:
    """Copy a job's curves out of the database, by name.

    Long curves spill into a nameless file in `folder`, so a slow client holds little memory and no transaction.
    """
    after = -1 if after_step is None else after_step
    query = sa.select(chunks.c.name, chunks.c.points, chunks.c.size).where(
        chunks.c.job_id == job_id, chunks.c.per == per, chunks.c.last_step > after
    )
    curves: dict[str, StoredCurve] = {}
    spool = _Spool(folder)
    with tx.execute(query.order_by(chunks.c.name, chunks.c.seq).execution_options(yield_per=32)) as rows:
        for stored_name, packed, size in rows:
            if (name := stored_name.decode()) not in curves:
                curves[name] = StoredCurve(after, spool)
            curves[name].extend(packed, size)
    return curves


def drop_after(tx: sa.Connection, job_id: str, step: int) -> None:
    """Delete the points after `step` from all of a job's curves."""
    later = (chunks.c.job_id == job_id, chunks.c.last_step > step)
    tx.execute(sa.delete(chunks).where(*later, chunks.c.first_step > step))
    for chunk in tx.execute(sa.select(chunks).where(*later)).all():
        points = unpack(chunk.points)
        _rewrite(tx, chunk.seq, _columns(points[points["step"] <= step]))


def _rewrite(tx: sa.Connection, seq: int, columns: list[np.ndarray]) -> None:
    tx.execute(sa.update(chunks).where(chunks.c.seq == seq).values(_packed(columns)))


def _columns(points: Points) -> list[np.ndarray]:
    return [points["epoch"], points["step"], points["value"]]


def _packed(columns: list[np.ndarray]) -> dict[str, int | bytes]:
    """The values of a chunk's row for these epochs, steps and values."""
    steps = columns[1]
    return {"size": len(steps), "first_step": int(steps[0]), "last_step": int(steps[-1]), "points": pack(*columns)}
