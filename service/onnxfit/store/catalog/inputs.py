"""The inputs of jobs: models, datasets and other jobs' checkpoints.

None can be deleted while an unfinished job needs it.
"""

import sqlalchemy as sa

from onnxfit.errors import Conflict, NotFound, listed
from onnxfit.schemas.companions import COMPANIONS
from onnxfit.schemas.job_protocol import PREPARED
from onnxfit.schemas.resources import UNFINISHED
from onnxfit.spec import JobSpec
from onnxfit.store.blobs import references
from onnxfit.store.blobs.storage import StoredFile
from onnxfit.store.db import tables
from onnxfit.store.db.database import draw_on_reserve, lock
from onnxfit.store.db.queries import row_of
from onnxfit.store.db.tables import job_inputs, jobs

_TABLES = {"model": tables.models, "data": tables.datasets, "job": jobs}


def file_of(tx: sa.Connection, id: str) -> StoredFile:
    """The stored file that an id in a spec stands for. For a job, that is its last checkpoint."""
    table = _TABLES.get(id.partition("_")[0])
    if table is None:
        raise NotFound(f"{id[:100]!r} is not the id of a model, a dataset or a job.")
    row = row_of(tx, table, id)
    if table is jobs and row["status"] in UNFINISHED:
        raise Conflict(f"Job {id} is still {row['status']}. Wait for it or cancel it first.", "job_unfinished")
    name = references.CHECKPOINT if table is jobs else references.FILE
    if file := references.find(tx, id, name):
        return file
    row_of(tx, table, id)  # it may have been deleted just now
    raise Conflict(f"{id} has no checkpoint to go on from.", "no_checkpoint")


def files_of(tx: sa.Connection, spec: JobSpec) -> dict[str, StoredFile]:
    """The stored files that a spec refers to, by the keys of `Assignment.files`."""
    return {id: file_of(tx, id) for id in spec.references()} | companions_of(tx, spec.model_id)


def prepared_files(tx: sa.Connection, job_id: str) -> dict[str, StoredFile]:
    """The files that were made from a job's data at its submission, by key. The job holds them until it ends."""
    return {name: file for name, file in references.owned_by(tx, job_id).items() if name.startswith(PREPARED)}


def resumes_cut_short(tx: sa.Connection, spec: JobSpec) -> bool:
    """Whether the job in `resume_from` failed or was cancelled."""
    return spec.resume_from is not None and row_of(tx, jobs, spec.resume_from)["status"] != "succeeded"


def companions_of(tx: sa.Connection, model_id: str) -> dict[str, StoredFile]:
    """The files that came with a model, such as its tokenizer, as entries for a job's files."""
    return {name: file for name, file in references.owned_by(tx, model_id).items() if name in COMPANIONS}


def reserve(tx: sa.Connection, job_id: str, ids: list[str]) -> None:
    """Record a new job's inputs, which keeps them from being deleted. Raises if one is gone already."""
    lock(tx, *ids)
    for id in ids:
        file_of(tx, id)
    tx.execute(sa.insert(job_inputs), [{"job_id": job_id, "input_id": id} for id in ids])


def delete_unless_needed(tx: sa.Connection, table: sa.Table, id: str) -> None:
    """Delete a model, dataset or job and release its files. Raises `Conflict` if an unfinished job needs it."""
    draw_on_reserve(tx)
    lock(tx, id)
    row_of(tx, table, id)
    users = sa.select(jobs.c.id).join(job_inputs).where(job_inputs.c.input_id == id, jobs.c.status.in_(UNFINISHED))
    if needed_by := tx.scalars(users).all():
        raise Conflict(f"{id} is needed by unfinished jobs: {listed(needed_by)}. Wait for or cancel them.", "in_use")
    tx.execute(sa.delete(table).where(table.c.id == id))
    references.release(tx, id)
