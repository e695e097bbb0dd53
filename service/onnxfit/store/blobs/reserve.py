"""Disk space that is set aside where no other program can take it.

With SQLite, even starting and deleting need some.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

KEPT_FREE = 16 * 2**20  # uploads and jobs leave this much free
_RESERVE_BYTES = 2**22
_TRANSACTION_BYTES = 2**19  # enough for a small one, such as a deletion


class Reserve:
    """A few megabytes of ballast, which can be given back when the disk is full.

    It lies in the scratch folder's lock file. That outlasts every process, as the next one may find the disk full.
    """

    def __init__(self, scratch_root: Path) -> None:
        self._path = scratch_root / "lock"

    def fill(self) -> None:
        """Top up the reserve, if the disk has room to spare."""
        with suppress(OSError):
            if self._free_bytes() > KEPT_FREE + _RESERVE_BYTES:
                with self._path.open("ab") as file:
                    file.write(os.urandom(max(0, _RESERVE_BYTES - file.tell())))  # some file systems compress zeros

    def draw(self) -> None:
        """If the disk is full, free enough of the reserve for a small transaction."""
        with suppress(OSError):
            if (lacking := _TRANSACTION_BYTES - self._free_bytes()) > 0:
                os.truncate(self._path, max(0, self._path.stat().st_size - lacking))

    def _free_bytes(self) -> int:
        return shutil.disk_usage(self._path.parent).free
