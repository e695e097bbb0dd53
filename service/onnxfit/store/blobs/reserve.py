"""Room that is set aside where no other program can take it. With SQLite, even starting and deleting need some."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

KEPT_FREE = 16 * 2**20  # by uploads and jobs
_RESERVE_BYTES, _BYTES_TO_DELETE = 2**22, 2**19


class Reserve:
    """It lies in the scratch folder's lock file. That outlasts every process, as the next may find the disk full."""

    def __init__(self, scratch_root: Path) -> None:
        self._path = scratch_root / "lock"

    def fill(self) -> None:
        with suppress(OSError):
            if self._free_bytes() > KEPT_FREE + _RESERVE_BYTES:
                with self._path.open("ab") as file:
                    file.write(os.urandom(max(0, _RESERVE_BYTES - file.tell())))  # some file systems compress zeros

    def draw(self) -> None:
        """If the disk is full, give it back enough for a small transaction."""
        with suppress(OSError):
            if (lacking := _BYTES_TO_DELETE - self._free_bytes()) > 0:
                os.truncate(self._path, max(0, self._path.stat().st_size - lacking))

    def _free_bytes(self) -> int:
        return shutil.disk_usage(self._path.parent).free
