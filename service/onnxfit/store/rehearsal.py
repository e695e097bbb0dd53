"""Takes a made-up job through the tables, in a transaction that is rolled back.

SQLAlchemy compiles each statement when it is first run. For those on a job's way that would add a third to the time of
a small first job.
"""

import logging
from contextlib import suppress
from pathlib import Path

import numpy as np
import sqlalchemy as sa

from onnxfit.errors import first_line
from onnxfit.schemas.descriptions import DatasetDescription, ModelDescription, Progress, Scores
from onnxfit.schemas.job_protocol import CurvePoints, ModelFile, Report
from onnxfit.schemas.resources import JobPlan, Result
from onnxfit.spec import JobSpec
from onnxfit.store.blobs import references
from onnxfit.store.blobs.references import HeldContent
from onnxfit.store.catalog import datasets, models, quotas
from onnxfit.store.db.database import Database
from onnxfit.store.db.queries import new_id
from onnxfit.store.db.tables import jobs
from onnxfit.store.jobs import curves, queue, records

log = logging.getLogger(__name__)


class _RollBack(Exception):
    """Ends the transaction with no commit, and so with no announcement."""


def rehearse_a_job(database: Database) -> None:
    """Run the statements that a job needs, and leave no row behind. An outage only ends it early."""
    name = new_id("rehearsal")  # of its project, its worker and its line in the queue, so that it meets no other job
    try:
        with suppress(_RollBack), database.of(name).write() as tx:
            _run(tx, _submit(tx, name), name)
            raise _RollBack
    except (sa.exc.SQLAlchemyError, OSError) as error:
        log.debug("A job's statements could not be rehearsed: %s", first_line(error))


def _submit(tx: sa.Connection, name: str) -> JobSpec:
    spec = JobSpec(model_id=new_id("model"), dataset_id=new_id("data"))
    quotas.require_place_in_queue(tx, 1)
    quotas.require_storage(tx, 1, 0)
    model = ModelDescription(opsets={}, inputs=[], outputs=[], weights=[], trainable=True, problems=[])
    models.add(tx, spec.model_id, name, ModelFile(Path(), model, zipped=False), _held(tx))
    dataset, content = DatasetDescription(rows=0, columns=[], warnings=[]), _held(tx)
    datasets.add(tx, spec.dataset_id, name, dataset, uploaded=content, converted=content)
    id = records.submit(tx, JobPlan(spec=spec, warnings=[], progress=Progress())).id
    tx.execute(sa.update(jobs).filter_by(id=id).values(wanted_device=name))
    return spec


def _run(tx: sa.Connection, spec: JobSpec, name: str) -> None:
    lease = queue.claim(tx, name, name, runnable={name}, seconds=1)
    if not lease:  # a real claim may miss too
        return
    queue.settle_threads(tx, lease, 1)
    queue.cancel_requested(tx, lease)
    one = np.ones(1, np.int64)
    points = CurvePoints(curves.TRAINING_LOSS, "step", one, one, np.ones(1))
    queue.record(tx, lease, Report(device="cpu"))
    queue.record(tx, lease, Report(spec=spec))
    queue.record(tx, lease, Report(Progress(step=1), 1, [points], spec=spec), checkpoint=_held(tx))
    references.has_garbage(tx)
    scores = Scores(loss=0)
    outcome = {"before": scores, "after": scores, "measured_on": "train", "improved": False, "trained_weights": []}
    queue.succeed(tx, lease, Result.model_validate(outcome | {"model_id": spec.model_id}))
    records.states_of(tx, [lease.job_id])


def _held(tx: sa.Connection) -> HeldContent:
    content = HeldContent(new_id("content"), 0, new_id("hold"))
    references.hold_content(tx, content, content.holder, content.holder)
    return content
