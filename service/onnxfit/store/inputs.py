"""What jobs read: models, datasets and other jobs' checkpoints. None of it goes while an unfinished job needs it."""

from pathlib import Path

import sqlalchemy as sa

from onnxfit.errors import Conflict, NotFound, listed
from onnxfit.messages import TOKENIZER
from onnxfit.store import files, tables
from onnxfit.store.database import lock
from onnxfit.store.resources import UNFINISHED
from onnxfit.store.rows import row_of
from onnxfit.store.tables import job_inputs, jobs

_TABLES = {"model": tables.models, "data": tables.datasets, "job": jobs}


def hash_of(tx: sa.Connection, id: str) -> str:
    """The stored file that an id in a spec stands for."""
    table = _TABLES.get(id.partition("_")[0])
    if table is None:
        raise NotFound(f"{id[:100]!r} is not the id of a model, a dataset or a job.")
    row = row_of(tx, table, id)
    if table is jobs and row["status"] in UNFINISHED:
        raise Conflict(f"Job {id} is still {row['status']}. Wait for it or cancel it first.", "job_unfinished")
    sha256 = files.hash_of(tx, id, files.CHECKPOINT if table is jobs else files.FILE)
    if sha256 is None:
        raise Conflict(f"{id} has no checkpoint to go on from.", "no_checkpoint")
    return sha256


def tokenizer_of(tx: sa.Connection, stored: files.Files, model_id: str) -> dict[str, Path]:
    """What a model's tokenizer adds to a job's files: nothing, if it has none."""
    sha256 = files.hash_of(tx, model_id, files.TOKENIZER)
    return {TOKENIZER: stored.path(sha256)} if sha256 else {}


def reserve(tx: sa.Connection, job_id: str, ids: list[str]) -> None:
    lock(tx, *ids)
    for id in ids:
        hash_of(tx, id)
    tx.execute(sa.insert(job_inputs), [{"job_id": job_id, "input_id": id} for id in ids])


def delete_unless_needed(tx: sa.Connection, table: sa.Table, id: str) -> None:
    lock(tx, id)
    row_of(tx, table, id)
    users = sa.select(jobs.c.id).join(job_inputs).where(job_inputs.c.input_id == id, jobs.c.status.in_(UNFINISHED))
    if needed_by := tx.scalars(users).all():
        raise Conflict(f"{id} is needed by unfinished jobs: {listed(needed_by)}. Wait for or cancel them.", "in_use")
    tx.execute(sa.delete(table).where(table.c.id == id))
    files.release(tx, id)
