"""Tells outages of the store, such as a restart or a full disk, from bugs in onnxfit."""

import errno
import sqlite3

import sqlalchemy as sa

from onnxfit.errors import StorageFull, StorageUnreachable, Unavailable

_POSTGRESQL_FULL = "53100"
_POSTGRESQL_TRANSIENT = ("25006", "25P03")  # read-only, as in a failover; ended for being idle in a transaction
_POSTGRESQL_PAST_A_LIMIT = "54"  # the class of statements that are too large or too complex


def outage_of(error: BaseException) -> Unavailable | None:
    """The error to show a user if `error` is an outage, so that trying again later may help. None for any other."""
    if isinstance(error, StorageFull | StorageUnreachable):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return StorageFull(StorageFull.advice)
    away = Unavailable("The database is not available. Try again shortly.")
    if isinstance(error, sa.exc.TimeoutError):
        return away
    if not isinstance(error, sa.exc.DBAPIError):
        return None
    state = getattr(error.orig, "sqlstate", None) or ""
    sqlite_code = getattr(error.orig, "sqlite_errorcode", None)
    if state == _POSTGRESQL_FULL or sqlite_code == sqlite3.SQLITE_FULL:
        return StorageFull("The database's disk is full. Delete models, datasets or jobs, or add space.")
    # The drivers call these operational too, but the statement is at fault, as with a syntax error or a missing table.
    if sqlite_code == sqlite3.SQLITE_ERROR or state.startswith(_POSTGRESQL_PAST_A_LIMIT):
        return None
    if isinstance(error, sa.exc.OperationalError) or error.connection_invalidated or state in _POSTGRESQL_TRANSIENT:
        return away
    return None
