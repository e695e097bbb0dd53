"""Runs a task on a stored model or dataset."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from starlette.concurrency import run_in_threadpool

from onnxfit.api.context import Context
from onnxfit.errors import OnnxfitError
from onnxfit.store import inputs


async def run_on_stored(
    service: Context, get: Callable[[sa.Connection, str], object], id: str, task: str, folder: Path, **arguments: Any
) -> Any:
    """`get` is the store's for the kind that the route is about, and refuses an id of any other."""

    def file() -> Path:
        with service.database.read() as tx:
            get(tx, id)
            return service.files.path(inputs.hash_of(tx, id))

    path = await run_in_threadpool(file)
    try:
        return await service.run_task(task, folder, file=path, **arguments)
    except OnnxfitError:
        await run_in_threadpool(file)  # if it was deleted meanwhile, that is the cause
        raise
