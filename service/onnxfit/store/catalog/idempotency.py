"""Keeps the first answer to each `Idempotency-Key` for a day, so that a repeated request gets it again."""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from pydantic import BaseModel

from onnxfit.errors import InvalidInput
from onnxfit.store.db.database import Now, lock, owning_project
from onnxfit.store.db.tables import idempotency_keys as keys

_KEEP_SECONDS = 24 * 3600


@dataclass(frozen=True)
class KeyedRequest:
    """A request with an `Idempotency-Key`. The fingerprint tells whether a repeat has the same body."""

    route: str
    key: str
    fingerprint: str


def first_answer(tx: sa.Connection, request: KeyedRequest) -> dict[str, Any] | None:
    """The answer that this key got before, or None if the key is new.

    In a write transaction, no one else can then use the key until the transaction ends.
    """
    lock(tx, f"{owning_project(tx)} {request.route} {request.key}")
    row = tx.execute(sa.select(keys).where(_same_key(tx, request), keys.c.expires_at >= Now())).first()
    if row and row.fingerprint != request.fingerprint:
        detail = f"The Idempotency-Key {request.key!r} was used with another body. Use a new key for a new request."
        raise InvalidInput(detail, "idempotency_key_reused")
    return row.answer if row else None


def is_known(tx: sa.Connection, key: str | None) -> bool:
    """Whether the project has used this key on any route."""
    used = sa.exists().where(keys.c.project == owning_project(tx), keys.c.key == key, keys.c.expires_at >= Now())
    return bool(key and tx.scalar(sa.select(used)))


def remember(tx: sa.Connection, request: KeyedRequest, answer: BaseModel) -> None:
    """Keep the answer for repeats of the request, and clear away expired keys."""
    tx.execute(sa.delete(keys).where(keys.c.expires_at < Now()))
    kept = {"project": owning_project(tx), "answer": answer, "expires_at": Now() + _KEEP_SECONDS}
    tx.execute(sa.insert(keys).values(vars(request) | kept))


def _same_key(tx: sa.Connection, request: KeyedRequest) -> sa.ColumnElement[bool]:
    return sa.and_(keys.c.project == owning_project(tx), keys.c.route == request.route, keys.c.key == request.key)
