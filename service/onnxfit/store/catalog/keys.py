"""Access keys. Each belongs to a project, and only its hash is kept."""

import hashlib
import re
import secrets
from datetime import datetime

import sqlalchemy as sa
from pydantic import BaseModel

from onnxfit.errors import InvalidInput, NotFound
from onnxfit.store.db.database import Now
from onnxfit.store.db.queries import new_id
from onnxfit.store.db.tables import access_keys as keys

_PREFIX = "onnxfit_"  # so that a scanner for leaked secrets can know one
_MOST_NAME_LENGTH = 100
_PROJECT_OF_A_HASH = sa.select(keys.c.project).where(keys.c.sha256 == sa.bindparam("hash"), keys.c.revoked_at.is_(None))


class Key(BaseModel):
    """The record of an access key, without its secret."""

    id: str
    project: str
    name: str
    ends_with: str  # enough for its holder to tell which one it is
    created_at: datetime
    revoked_at: datetime | None


def create(tx: sa.Connection, project: str, name: str = "") -> tuple[Key, str]:
    """Make a key for a project. Returns its record and its secret, which cannot be read again."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,63}", project):
        raise InvalidInput(
            f"{project[:100]!r} cannot name a project. Use up to 64 lowercase letters, digits, dots, dashes and "
            "underscores, and begin with a letter or a digit."
        )
    if len(name) > _MOST_NAME_LENGTH or not name.isprintable():
        raise InvalidInput(f"A key's name is one line of at most {_MOST_NAME_LENGTH} printable characters.")
    secret = _PREFIX + secrets.token_hex(24)
    row = {"id": new_id("key"), "project": project, "name": name, "ends_with": secret[-4:], "sha256": _hash(secret)}
    return _key(tx.execute(sa.insert(keys).values(**row, created_at=Now()).returning(keys)).one()), secret


def every(tx: sa.Connection, project: str | None = None) -> list[Key]:
    """List the keys of one project or of all, newest first."""
    query = sa.select(keys).order_by(keys.c.seq.desc())
    if project:
        query = query.filter_by(project=project)
    return [_key(row) for row in tx.execute(query)]


def revoke(tx: sa.Connection, id: str) -> Key:
    """Stop a key from working. Its project keeps all that it holds."""
    if id.startswith(_PREFIX):
        raise InvalidInput("That is a key's secret. Give its id, which `onnxfit keys list` shows.")
    revoked = sa.update(keys).filter_by(id=id).values(revoked_at=sa.func.coalesce(keys.c.revoked_at, Now()))
    if not (row := id.isprintable() and tx.execute(revoked.returning(keys)).first()):
        raise NotFound(f"There is no key {id[:100]!r}. `onnxfit keys list` shows those that exist.")
    return _key(row)


def project_opened_by(tx: sa.Connection, secret: str) -> str | None:
    """The project that a secret gives access to, or None if it is unknown or revoked."""
    return tx.scalar(_PROJECT_OF_A_HASH, {"hash": _hash(secret)})


def _hash(secret: str) -> str:
    """Hash a secret. It has 192 random bits, so a slow or salted hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _key(row: sa.Row[tuple[object, ...]]) -> Key:
    return Key.model_validate(row, from_attributes=True)
