"""Runs a task on stored models and datasets."""

from collections.abc import Callable
from pathlib import Path

import sqlalchemy as sa

from onnxfit.api.context import Context
from onnxfit.api.http.thread_pools import FETCHING
from onnxfit.errors import Conflict, InvalidSpec, NotFound, OnnxfitError
from onnxfit.schemas.tasks import Returns, Task
from onnxfit.spec import EvaluationSpec
from onnxfit.spec.reading import texts_in
from onnxfit.store.blobs.storage import StoredFile
from onnxfit.store.catalog import inputs

_PREFIXES = {"model_id": "model_", "dataset_id": "data_", "resume_from": "job_"}


async def run_on_fetched(service: Context, fetch: Callable[[], Task[Returns]]) -> Returns:
    """Run the task that `fetch` builds from stored files."""
    task = await FETCHING.run(fetch)
    try:
        return await service.run_task(task)
    except OnnxfitError:
        await FETCHING.run(fetch)  # if something was deleted meanwhile, that is the cause
        raise


async def run_on_stored(
    service: Context,
    get: Callable[[sa.Connection, str], object],
    id: str,
    folder: Path,
    task_for: Callable[[Path], Task[Returns]],
) -> Returns:
    """Run a task on the file of one model or dataset. `get` looks up that kind, and refuses an id of any other."""

    def fetch() -> Task[Returns]:
        with service.database.read() as tx:
            get(tx, id)
            stored = inputs.file_of(tx, id)
        return task_for(service.files.checked_path(stored, id, folder))

    return await run_on_fetched(service, fetch)


def files_named(tx: sa.Connection, spec: EvaluationSpec, ids: list[str]) -> dict[str, StoredFile]:
    """Return the stored files for `ids`, which are among the spec's references. A refusal names the field."""
    fields = [(field, text) for field, text in texts_in(spec.model_dump()) if text in ids]
    for field, id in fields:
        prefix = _PREFIXES.get(field.rpartition(".")[2], "")
        if not id.startswith(prefix):
            raise InvalidSpec(f"{field}: {id[:100]!r} is the wrong kind of id; it must begin with {prefix!r}.")
    files = {}
    for id in ids:
        try:
            files[id] = inputs.file_of(tx, id)
        except NotFound as error:
            field = next(field for field, text in fields if text == id)
            raise InvalidSpec(f"{field}: {error.detail}", error.code) from None
    if spec.model_id in ids:
        files |= inputs.companions_of(tx, spec.model_id)
    return files


def files_of_a_job(tx: sa.Connection, job_id: str, ids: list[str], wanted: str) -> dict[str, StoredFile]:
    """Return the stored files that a job's `wanted` things are made from. Raises `Conflict` if one has been deleted."""
    files = {}
    for id in ids:
        try:
            files[id] = inputs.file_of(tx, id)
        except NotFound:
            detail = f"The {wanted} of job {job_id} are made from {id}, which has been deleted."
            raise Conflict(detail, "input_deleted") from None
    return files
