"""Who uses which stored file. Equal content is stored once, and goes when its last reference does.

A reference is made before its file is written, and dropped in the transaction that removes the file. So an upload
cannot lose its file to a delete of the same content, and a crash leaves no file that a later `collect` misses.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa

from onnxfit.store.database import Database, Now, lock
from onnxfit.store.rows import new_id
from onnxfit.store.storage import Content, LocalStorage
from onnxfit.store.tables import file_references as references

FILE = "file"
CHECKPOINT = "checkpoint"
TOKENIZER = "tokenizer"
_HOLD_SECONDS = 24 * 3600  # matters only if the holder dies
_RELEASED = {"owner": None, "name": None, "expires_at": 0}


class Files:
    def __init__(self, database: Database, storage: LocalStorage) -> None:
        self._database = database
        self._storage = storage

    def path(self, sha256: str) -> Path:
        return self._storage.path(sha256)

    @contextmanager
    def adding(self, file: Path, content: Content | None = None) -> Iterator[Content]:
        """Move `file` into the storage. It stays only if a transaction within the block calls `attach`."""
        content = content or Content.of(file)
        holder = new_id("hold")
        with self._database.write() as tx:
            lock(tx, content.sha256)
            hold = {"owner": holder, "name": FILE, "sha256": content.sha256, "expires_at": Now() + _HOLD_SECONDS}
            tx.execute(sa.insert(references).values(hold))
        try:
            self._storage.put(file, content.sha256)
            yield content
        finally:
            with self._database.write() as tx:
                self._drop(tx, content.sha256, references.c.owner == holder)
            self.collect()

    def collect(self) -> None:
        """Drop released and expired references, and remove the files that then have none."""
        expired = references.c.expires_at < Now()
        with self._database.read() as tx:
            hashes = set(tx.scalars(sa.select(references.c.sha256).where(expired)))
        for sha256 in hashes:
            with self._database.write() as tx:
                self._drop(tx, sha256, expired)

    def _drop(self, tx: sa.Connection, sha256: str, which: sa.ColumnElement[bool]) -> None:
        """Drop some of a file's references, and the file with its last."""
        of_this_file = references.c.sha256 == sha256
        lock(tx, sha256)
        tx.execute(sa.delete(references).where(of_this_file, which))
        if not tx.scalar(sa.select(sa.exists().where(of_this_file))):
            self._storage.remove(sha256)


def attach(tx: sa.Connection, owner: str, name: str, content: Content) -> None:
    """Make `content`, which is being added, the owner's file of that name, in place of any earlier one."""
    tx.execute(sa.update(references).where(references.c.owner == owner, references.c.name == name).values(_RELEASED))
    refer(tx, owner, name, content.sha256)


def refer(tx: sa.Connection, owner: str, name: str, sha256: str) -> None:
    """Give a new owner a file that is being added, or whose other owner outlasts this transaction."""
    tx.execute(sa.insert(references).values(owner=owner, name=name, sha256=sha256))


def release(tx: sa.Connection, owner: str) -> None:
    """Give up all of the owner's files. The next `collect` frees them."""
    tx.execute(sa.update(references).where(references.c.owner == owner).values(_RELEASED))


def hash_of(tx: sa.Connection, owner: str, name: str) -> str | None:
    return tx.scalar(sa.select(references.c.sha256).where(references.c.owner == owner, references.c.name == name))
