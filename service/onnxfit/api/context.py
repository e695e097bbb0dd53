"""What every route may use: its project's view of the store, the settings, and child processes."""

import asyncio
import copy
import tempfile
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Self

import anyio
from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from onnxfit import logs
from onnxfit.api.access import project_of
from onnxfit.api.watcher import Watcher
from onnxfit.errors import Unauthorized
from onnxfit.processes.child import Limits, run_task
from onnxfit.schemas.tasks import Returns, Task
from onnxfit.settings import Settings
from onnxfit.store import Store
from onnxfit.system.open_files import raise_open_file_limit

_BEARER = HTTPBearer(
    scheme_name="key",
    description="An access key from `onnxfit keys create`. On loopback, none is needed.",
    auto_error=False,
)
_KEY_TRUSTED_SECONDS = 4


class Context:
    """The service's shared state. Each request gets a copy, from `for_key`, that is limited to its project."""

    def __init__(self, store: Store, settings: Settings, stopping: threading.Event) -> None:
        self.store = store
        self.database = store.database
        self.files = store.files
        self.settings = settings
        self.stopping = stopping
        self.watcher = Watcher(store.database, stopping, raise_open_file_limit())
        self._secret: str | None = None
        self._authenticated_at = 0.0
        self._key_checks: dict[str, asyncio.Task[str]] = {}  # the recent checks by key, shared by all requests
        # Tasks have threads of their own, so that slow ones cannot keep other requests waiting.
        self._task_slots = anyio.CapacityLimiter(settings.task_processes)

    async def for_key(self, secret: str | None) -> Self:
        """Return the context of one request. Its `database` shows only what belongs to the key's project."""
        project = await project_of(secret, self.store.database, self.settings)
        context = copy.copy(self)
        context.database = self.store.database.of(project)
        context._secret = secret
        context._authenticated_at = time.monotonic()
        return context

    async def check_key(self) -> None:
        """Raise if the key has been revoked since this long-running request began.

        It may be called often. All requests with one key share one database query every few seconds.
        """
        if self._secret is None or time.monotonic() - self._authenticated_at < _KEY_TRUSTED_SECONDS:
            return
        if not (check := self._key_checks.get(self._secret)):
            check = asyncio.create_task(project_of(self._secret, self.store.database, self.settings))
            self._key_checks[self._secret] = check
            asyncio.get_running_loop().call_later(_KEY_TRUSTED_SECONDS, self._key_checks.pop, self._secret)
        await asyncio.shield(check)

    async def run_task(self, task: Task[Returns]) -> Returns:
        """Run a task in a child process. If the request is cut off, the process is killed."""
        run = partial(run_task, task, Limits.for_tasks(self.settings), anyio.from_thread.check_cancelled)
        return await anyio.to_thread.run_sync(run, limiter=self._task_slots)


def scratch_in(folder: Path) -> Path:
    """Make an empty folder for one task, which lasts as long as the request's `folder`."""
    return Path(tempfile.mkdtemp(dir=folder))


async def authenticate(
    request: Request, key: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)]
) -> Context:
    """Check the request's key, and return the context of its project."""
    # Another scheme is for a proxy in front. An empty key is a mistake, which must not open the default project.
    if not key and request.headers.get("authorization", "").strip().lower() == "bearer":
        raise Unauthorized("The header `Authorization: Bearer` has no key after it.", "invalid_key")
    return await request.app.state.context.for_key(key.credentials if key else None)


Service = Annotated[Context, Depends(authenticate)]


def _request_folder(service: Service) -> Iterator[Path]:
    with service.store.scratch.folder() as folder:
        yield folder


RequestFolder = Annotated[Path, Depends(_request_folder, scope="function")]


def _download_folder(service: Service) -> Iterator[Path]:
    with service.store.scratch.place() as folder:
        yield folder


DownloadFolder = Annotated[Path, Depends(_download_folder, scope="request")]  # lasts until the response is sent


async def note_project(service: Service) -> None:
    """Add the request's project to its log lines."""
    logs.note(project=service.database.project)
