"""Runs a task on stored models and datasets."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from onnxfit.api.context import Context
from onnxfit.api.http.thread_pools import FETCHING
from onnxfit.errors import InvalidSpec, NotFound, OnnxfitError
from onnxfit.spec import EvaluationSpec
from onnxfit.spec.reading import texts_in
from onnxfit.store.blobs.storage import StoredFile
from onnxfit.store.catalog import inputs

_PREFIXES = {"model_id": "model_", "dataset_id": "data_", "resume_from": "job_"}


async def run_on_fetched(
    service: Context, task: str, folder: Path, fetch: Callable[[], Mapping[str, Any]], **arguments: Any
) -> Any:
    """`fetch` gives those of the task's arguments that come from the store."""
    fetched = await FETCHING.run(fetch)
    try:
        return await service.run_task(task, folder, **fetched, **arguments)
    except OnnxfitError:
        await FETCHING.run(fetch)  # if something was deleted meanwhile, that is the cause
        raise


async def run_on_stored(
    service: Context, get: Callable[[sa.Connection, str], object], id: str, task: str, folder: Path, **arguments: Any
) -> Any:
    """`get` is the store's for the kind that the route is about, and refuses an id of any other."""

    def fetch() -> dict[str, Path]:
        with service.database.read() as tx:
            get(tx, id)
            stored = inputs.file_of(tx, id)
        return {"file": service.files.checked_path(stored, id, folder)}

    return await run_on_fetched(service, task, folder, fetch, **arguments)


def files_named(tx: sa.Connection, spec: EvaluationSpec, ids: list[str]) -> dict[str, StoredFile]:
    """The files for these of a spec's references. A refusal names the field."""
    fields = [(field, text) for field, text in texts_in(spec.model_dump()) if text in ids]
    for field, id in fields:
        if not id.startswith(prefix := _PREFIXES.get(field.rpartition(".")[2], "")):
            raise InvalidSpec(f"{field}: {id[:100]!r} is not such an id; those begin with {prefix!r}.")
    found = {}
    for id in ids:
        try:
            found[id] = inputs.file_of(tx, id)
        except NotFound as error:
            field = next(field for field, text in fields if text == id)
            raise InvalidSpec(f"{field}: {error.detail}", error.code) from None
    return found | inputs.tokenizer_of(tx, spec.model_id) if spec.model_id in ids else found
