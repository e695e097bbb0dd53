"""Refuses an upload or a job before its body is read, if there is no room for it. `creation` settles a race."""

from fastapi import Depends, Request

from onnxfit.api.context import Service
from onnxfit.api.parameters import IdempotencyKey
from onnxfit.store import idempotency, quotas


def _require_room_for_an_upload(request: Request, service: Service, key: IdempotencyKey = None) -> None:
    size = int(request.headers.get("content-length", 0))
    if size > service.settings.max_upload_size:
        return  # that limit is the one to name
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
