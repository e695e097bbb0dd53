"""Creates a resource with all its files in one transaction, and at most once for an `Idempotency-Key`.

An upload or a job for which there is no room is refused before its body is read. The transaction settles any race.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

import anyio
import sqlalchemy as sa
from fastapi import Depends, Request
from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from onnxfit.api.context import Context, Service
from onnxfit.api.http.bodies import Upload
from onnxfit.api.http.deadlines import until_client_leaves
from onnxfit.api.http.parameters import IdempotencyKey
from onnxfit.api.http.thread_pools import TRANSFERS
from onnxfit.api.http.together import both
from onnxfit.spec.tables import TableOptions
from onnxfit.store.blobs.storage import Content, sync
from onnxfit.store.catalog import idempotency, quotas
from onnxfit.store.catalog.idempotency import KeyedRequest

Resource = TypeVar("Resource", bound=BaseModel)
Read = TypeVar("Read")
Stored = dict[Path, Content]


@dataclass(frozen=True)
class Creation(Generic[Resource]):
    """One request to create a model, a dataset or a job: call `earlier_answer`, do the slow work, then `commit`."""

    service: Context
    kind: type[Resource]
    upload: Upload
    key: str | None
    name: str | None = None  # from the query, and so part of what a key stands for
    options: TableOptions | None = None  # likewise
    _ready: Stored = field(default_factory=dict, init=False)  # the files that `hash_and_flush` has been through

    async def earlier_answer(self) -> Resource | None:
        """Return the response that this `Idempotency-Key` already got, if any. `commit` checks again, for races."""

        def read() -> Resource | None:
            with self.service.database.read() as tx:
                return self._first_answer(tx)

        if not self.key:
            return None
        return await run_in_threadpool(read)

    async def unless_abandoned(self, request: Request, reading: Awaitable[Read]) -> Read:
        """Await `reading`, but give up after it if the client has hung up, as nobody would learn of the resource.

        A client with an `Idempotency-Key` may come back for its answer, so its upload is kept.
        """
        leaving = asyncio.create_task(until_client_leaves(request))
        try:
            read = await reading
            if leaving.done() and not self.key:
                raise ClientDisconnect
            return read
        finally:
            leaving.cancel()

    async def hash_and_flush(self, files: Sequence[Path]) -> None:
        """Hash these files and flush them to the disk, both at once. That is the slow part of storing a large one.

        `commit` does it for any that are left. A route may call it earlier, beside its other work.
        """
        received = {part.path: part.content for part in self.upload.parts}
        new = [file for file in files if file not in self._ready]

        def hash_all() -> Stored:
            return {file: received.get(file) or Content.of(file, anyio.from_thread.check_cancelled) for file in new}

        def flush_all() -> None:
            if not self.service.settings.bucket_url:
                for file in new:
                    sync(file)

        if new:
            contents, _ = await both(
                partial(TRANSFERS.run, hash_all), partial(TRANSFERS.run_unless_cancelled, flush_all)
            )
            self._ready.update(contents)

    async def commit(
        self, files: list[Path], insert: Callable[[sa.Connection, Stored], Resource], derived: Sequence[Path] = ()
    ) -> Resource:
        """Move `files` into the storage, then write the rows that name them.

        `derived` files are stored too. The client did not send them, so they cannot take it past its quota.
        """
        await self.hash_and_flush([*files, *derived])
        return await TRANSFERS.run(self._commit, files, insert, derived)

    def _commit(
        self, files: list[Path], insert: Callable[[sa.Connection, Stored], Resource], derived: Sequence[Path]
    ) -> Resource:
        """Do the work of `commit`, in a thread."""
        with ExitStack() as stack:
            stored: Stored = {}
            for file in (*files, *derived):
                stored[file] = stack.enter_context(self.service.files.adding(file, self._ready[file]))
            tx = stack.enter_context(self.service.database.write())
            if answer := self._first_answer(tx):
                return answer
            quotas.take_turn(tx)
            size = sum(stored[file].size_bytes for file in set(files))
            quotas.require_storage(tx, self.service.settings.project_storage, size)
            answer = insert(tx, stored)
            if request := self._keyed_request():
                idempotency.remember(tx, request, answer)
            return answer

    def _first_answer(self, tx: sa.Connection) -> Resource | None:
        request = self._keyed_request()
        if not request:
            return None
        answer = idempotency.first_answer(tx, request)
        return self.kind.model_validate(answer) if answer else None

    def _keyed_request(self) -> KeyedRequest | None:
        if self.key is None:
            return None
        options = json.dumps(self.options.given) if self.options and self.options.given else ""
        return KeyedRequest(self.kind.__name__, self.key, f"{self.upload.fingerprint()}{options} {self.name or ''}")


def _require_room_for_an_upload(request: Request, service: Service, key: IdempotencyKey = None) -> None:
    size = int(request.headers.get("content-length", 0))
    if size > service.settings.max_upload_size:
        return  # reading the body refuses it, and names that limit
    service.store.scratch.require_room(size)
    with service.database.read() as tx:
        if not idempotency.is_known(tx, key):  # a retry adds nothing
            quotas.require_storage(tx, service.settings.project_storage, size)


def _require_room_for_a_job(service: Service, key: IdempotencyKey = None) -> None:
    with service.database.read() as tx:
        if not idempotency.is_known(tx, key):
            quotas.require_place_in_queue(tx, service.settings.project_queue)


FOR_AN_UPLOAD = [Depends(_require_room_for_an_upload)]
FOR_A_JOB = [Depends(_require_room_for_a_job), *FOR_AN_UPLOAD]
