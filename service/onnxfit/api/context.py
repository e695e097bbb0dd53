"""What every route may use: the store, the settings, and child processes."""

import tempfile
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import anyio
from fastapi import Depends, Request

from onnxfit.children import Limits, run_task
from onnxfit.settings import Settings
from onnxfit.store import Store


class Context:
    def __init__(self, store: Store, settings: Settings, stopping: threading.Event) -> None:
        self.store = store
        self.database = store.database
        self.files = store.files
        self.settings = settings
        self.stopping = stopping
        # Tasks have threads of their own, so that slow ones cannot keep other requests waiting.
        self._task_slots = anyio.CapacityLimiter(settings.task_processes)

    async def run_task(self, name: str, folder: Path, /, **arguments: Any) -> Any:
        """Run `onnxfit.tasks.<name>` in a child process. Its scratch lies in `folder`, and lasts as long."""
        scratch = Path(tempfile.mkdtemp(dir=folder))
        run = partial(run_task, f"onnxfit.tasks.{name}", Limits.for_tasks(self.settings), scratch=scratch, **arguments)
        return await anyio.to_thread.run_sync(run, limiter=self._task_slots)


async def _context(request: Request) -> Context:
    return request.app.state.context


Service = Annotated[Context, Depends(_context)]


def _request_folder(service: Service) -> Iterator[Path]:
    with service.store.scratch.folder() as folder:
        yield folder


RequestFolder = Annotated[Path, Depends(_request_folder, scope="function")]
