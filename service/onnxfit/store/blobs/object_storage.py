"""Files in a bucket, laid out as on a disk. They are used through checked local copies."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from onnxfit.store.blobs.bucket import Bucket
from onnxfit.store.blobs.file_cache import FileCache
from onnxfit.store.blobs.scratch import Scratch
from onnxfit.store.blobs.storage import Content, FileUse, HashChecker, StoredFile, write_blocks

_DOWNLOADS_BEFORE_DAMAGE = 2  # a wrong hash may be the network's fault, so it gets a second try


class ObjectStorage:
    """A `Storage` in a bucket, with a cache of local copies."""

    is_remote = True

    def __init__(self, bucket: Bucket, cache: FileCache, scratch: Scratch) -> None:
        self._bucket = bucket
        self._cache = cache
        self._scratch = scratch
        self._checker = HashChecker(changed_at=lambda status: status.st_mtime_ns)  # each new link changes the ctime
        self.id_place = f"{bucket.url}/id"

    def read_id(self) -> str | None:
        try:
            return next(self._bucket.blocks("id", expected_bytes=0), b"").decode(errors="replace").strip()
        except FileNotFoundError:
            return None

    def offer_id(self, id: str) -> None:
        self._bucket.create("id", f"{id}\n".encode())

    def path(self, location: str) -> str:
        return f"{self._bucket.url}/{_object_name(location)}"

    def has_files(self) -> bool:
        return self._bucket.has_any("files")

    def put(self, file: Path, stored: StoredFile, keep_copy: bool) -> None:
        self._bucket.upload(file, _object_name(stored.location))  # even if it is there, which mends a damaged one
        if keep_copy:
            self._cache.admit(file, stored)
        file.unlink()

    def blocks(self, file: StoredFile) -> Iterator[bytes]:
        return self._bucket.blocks(_object_name(file.location), file.size_bytes)

    def fetch(self, file: StoredFile, folder: Path, use: FileUse) -> Path | None:
        folder.mkdir(exist_ok=True)
        target = folder / file.location
        if target.exists() or self._from_cache(file, target, use):
            return target
        with self._cache.filling(file, use.meanwhile) as show_progress:
            if self._from_cache(file, target, use):  # another process may have downloaded it meanwhile
                return target
            self._scratch.require_room(file.size_bytes)
            for _ in range(_DOWNLOADS_BEFORE_DAMAGE):
                if self._download(file, target, use.meanwhile, show_progress):
                    self._checker.trust(target.stat(), file)
                    if use.keep_copy:
                        self._cache.admit(target, file)
                    return target
        return None

    def remove(self, location: str) -> None:
        self._cache.discard(location.partition("-")[0])
        self._bucket.remove(_object_name(location))

    def _from_cache(self, file: StoredFile, target: Path, use: FileUse) -> bool:
        """Link the cached copy to `target`.

        Returns False if there is none, or if it is damaged, which also discards it.
        """
        if not self._cache.link(file.sha256, target):
            return False
        with suppress(OSError):  # a copy that cannot be read says nothing of the original
            if self._checker.is_intact(target, file, use):
                return True
        target.unlink()
        self._cache.discard(file.sha256)
        return False

    def _download(self, file: StoredFile, target: Path, *after_each_block: Callable[[], None]) -> bool:
        """Download a file to `target`.

        Returns False, and leaves nothing there, if it is missing or has the wrong hash.
        """

        def blocks() -> Iterator[bytes]:
            for block in self.blocks(file):
                yield block
                for call in after_each_block:
                    call()

        is_intact = False
        try:
            with suppress(FileNotFoundError):
                is_intact = write_blocks(blocks(), target) == Content(file.sha256, file.size_bytes)
        finally:
            if not is_intact:
                target.unlink(missing_ok=True)
        return is_intact


def _object_name(location: str) -> str:
    return f"files/{location[:2]}/{location}"
