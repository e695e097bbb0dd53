"""Ties a database to its storage by a random id in both.

Without it, a process that was given another storage, or whose share is not mounted, would take every file for lost.
"""

import secrets

import sqlalchemy as sa

from onnxfit.errors import StorageUnreachable
from onnxfit.store.blobs.storage import Storage
from onnxfit.store.db.database import Database, lock
from onnxfit.store.db.tables import storage_ids


def link_storage(database: Database, storage: Storage) -> str:
    """Check that the database and the storage have the same id, and return it.

    A new database adopts the storage that it is first opened with.
    """
    with database.read() as tx:
        id = tx.scalar(sa.select(storage_ids.c.id))
    if id is None:
        if not storage.read_id():
            storage.offer_id(secrets.token_hex(16))
        if not (offered := storage.read_id()):
            raise StorageUnreachable(f"{storage.id_place} holds no id. Delete it, and start again.")
        with database.write() as tx:
            lock(tx, "pairing")  # another process may be adopting a storage too
            id = tx.scalar(sa.select(storage_ids.c.id))
            if id is None:
                id = offered
                tx.execute(sa.insert(storage_ids).values(id=id))
    if storage.read_id() != id:
        raise StorageUnreachable(
            f"{storage.id_place} does not hold this database's id. Give every process the same --data-dir or "
            "ONNXFIT_STORAGE_URL, and check that it is mounted. If the old storage is gone for good, write the id "
            f"{id} into that file."
        )
    return id
