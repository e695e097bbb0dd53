"""The disk cache of compiled code.

Jobs on one machine share it, and the least recently used entries are evicted first.
"""

import fcntl
import hashlib
import os
import shutil
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from uuid import uuid4

from onnxfit.archives import ZIP_DAMAGE
from onnxfit.cpp import toolchain

CacheEntry = Mapping[str, bytes]  # files, by name

_LIBRARY = "library.so"
_LONGEST_WAIT_SECONDS, _PAUSE_SECONDS = 15, 0.01


@dataclass(frozen=True)
class CodeCache:
    """A folder with a zip file for each entry, kept within `most_bytes`."""

    folder: Path
    most_bytes: int

    @property
    def entries_folder(self) -> Path:
        return self.folder / "compiled"

    @property
    def inductor_folder(self) -> Path:
        """Where torch keeps the kernels that it compiles for a GPU. It counts as one entry."""
        return self.entries_folder / "inductor"

    def has(self, key: str) -> bool:
        return self._path(key).exists()

    def get(self, key: str) -> CacheEntry | None:
        """Read an entry and mark it as recently used. Returns None if it is missing or damaged."""
        path = self._path(key)
        try:
            with zipfile.ZipFile(path) as archive:
                entry = {name: archive.read(name) for name in archive.namelist()}
        except (OSError, *ZIP_DAMAGE):
            return None
        with suppress(OSError):
            os.utime(path)
        return entry

    def put(self, key: str, entry: CacheEntry) -> None:
        """Store an entry atomically.

        Write errors are ignored: a cache that cannot be written costs time, and fails no job.
        """
        path = self._path(key)
        partial = path.with_name(f"{uuid4().hex}.partial")
        with suppress(OSError):
            self._make_folder()
            try:
                with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                    for name, content in entry.items():
                        archive.writestr(name, content)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
            self._evict()

    def library(self, key: str, build: Callable[[], bytes]) -> bytes:
        """Return the shared library stored under `key`, building and storing it first if it is missing."""
        if entry := self.get(key):
            return entry[_LIBRARY]
        with self._turn_to_build():
            if entry := self.get(key):  # another process has built it meanwhile
                return entry[_LIBRARY]
            code = build()
            self.put(key, {_LIBRARY: code})
        return code

    @contextmanager
    def _turn_to_build(self) -> Iterator[None]:
        """Wait while another process builds a library. If it takes too long, or there are no locks, both build."""
        with ExitStack() as stack:
            with suppress(OSError):
                self._make_folder()
                folder = os.open(self.entries_folder, os.O_RDONLY)
                stack.callback(os.close, folder)
                _lock_or_give_up(folder)
            yield

    def _make_folder(self) -> None:
        self.entries_folder.mkdir(parents=True, exist_ok=True, mode=0o700)  # it holds code that jobs run

    def _path(self, key: str) -> Path:
        return self.entries_folder / f"{key}.zip"

    def _evict(self) -> None:
        room = self.most_bytes
        for _, size, path in sorted(map(_usage_of, self.entries_folder.iterdir()), reverse=True):
            room -= size
            if room < 0 and path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            elif room < 0:
                path.unlink(missing_ok=True)


def key_for_code_of(package: Path, parts: object) -> str:
    """Make a cache key from `parts` and from all else that compiled code depends on.

    That is this processor's instructions, and the sources in `package`.
    """
    machine = toolchain.describe_cpu(toolchain.CPU_INSTRUCTION_FIELDS)
    return hashlib.sha256(repr((_source_hash(package), machine, parts)).encode()).hexdigest()


def _lock_or_give_up(descriptor: int) -> None:
    give_up_at = time.monotonic() + _LONGEST_WAIT_SECONDS  # the lock's holder may be frozen
    while time.monotonic() < give_up_at:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(_PAUSE_SECONDS)


def _usage_of(path: Path) -> tuple[float, int, Path]:
    """Return when an entry was last used, its size and its path. Another job may remove it meanwhile."""
    stats = []
    for member in (path, *path.rglob("*")):
        with suppress(OSError):
            stats.append(member.stat())
    last_used = max((stat.st_mtime for stat in stats), default=0)
    return last_used, sum(stat.st_size for stat in stats), path


@cache
def _source_hash(package: Path) -> str:
    sources = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".cpp", ".h"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
