"""All lasting state: rows in SQLite or PostgreSQL, and files by content hash.

The functions of this package's modules take a transaction, so that a caller can join several into one.
"""

from typing import Self

import sqlalchemy as sa

from onnxfit.errors import Unavailable, first_line
from onnxfit.settings import Settings
from onnxfit.store.bell import Bell
from onnxfit.store.database import Database
from onnxfit.store.files import Files
from onnxfit.store.migrate import migrate
from onnxfit.store.scratch import Scratch
from onnxfit.store.storage import LocalStorage


class Store:
    """Opening one migrates the database and clears away what dead processes left."""

    def __init__(self, settings: Settings) -> None:
        try:
            self.database = Database(settings.database)
            migrate(self.database)
            self.files = Files(self.database, LocalStorage(settings.storage_folder / "files"))
            self.files.collect()
            self.scratch = Scratch(settings.storage_folder / "scratch")
            self._bell = Bell(self.scratch.share, self.database.hear)
            self.database.pass_on = self._bell.ring_others
        except sa.exc.DBAPIError as error:
            raise Unavailable(f"The database cannot be opened: {first_line(error)}") from error
        except OSError as error:
            raise Unavailable(f"The data directory or the storage cannot be used: {error}") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bell.close()
        self.scratch.close()
        self.database.engine.dispose()

    def check(self) -> None:
        """Raise unless the database answers and the storage takes a write."""
        with self.database.read() as tx:
            tx.execute(sa.select(1))
        with self.scratch.folder() as folder:
            (folder / "probe").write_bytes(b"probe")
