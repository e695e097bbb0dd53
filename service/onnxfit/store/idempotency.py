"""The first answer to each `Idempotency-Key`, kept for a day."""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from pydantic import BaseModel

from onnxfit.errors import InvalidInput
from onnxfit.store.database import Now, lock
from onnxfit.store.tables import idempotency_keys as keys

_KEEP_SECONDS = 24 * 3600


@dataclass(frozen=True)
class KeyedRequest:
    route: str
    key: str
    fingerprint: str


def first_answer(tx: sa.Connection, request: KeyedRequest) -> dict[str, Any] | None:
    """Within a write, None also means that no one else can use the key until the transaction ends."""
    lock(tx, f"{request.route} {request.key}")
    row = tx.execute(sa.select(keys).where(_same_key(request), keys.c.expires_at >= Now())).first()
    if row and row.fingerprint != request.fingerprint:
        detail = f"The Idempotency-Key {request.key!r} was used with another body. Use a new key for a new request."
        raise InvalidInput(detail, "idempotency_key_reused")
    return row.answer if row else None


def remember(tx: sa.Connection, request: KeyedRequest, answer: BaseModel) -> None:
    tx.execute(sa.delete(keys).where(keys.c.expires_at < Now()))
    tx.execute(sa.insert(keys).values(**vars(request), answer=answer, expires_at=Now() + _KEEP_SECONDS))


def _same_key(request: KeyedRequest) -> sa.ColumnElement[bool]:
    return sa.and_(keys.c.route == request.route, keys.c.key == request.key)
