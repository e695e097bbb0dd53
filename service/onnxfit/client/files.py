"""Files on the caller's machine: downloads that resume, atomic writes, and temporary folders."""

import hashlib
import os
import secrets
import shutil
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

import httpx

from onnxfit.client.connection import Connection
from onnxfit.errors import InvalidInput, OnnxfitError, Unavailable
from onnxfit.schemas.resources import Model


def check_writable(path: Path) -> None:
    """Refuse a path that cannot be written, so that a typo shows before the training and not after it."""
    with _explaining_failures(path), _draft_for(path):
        pass


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file atomically. `path` is untouched unless the block ends without an error."""
    with _explaining_failures(path), _draft_for(path) as (file, target):
        yield file
        file.flush()
        os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(target, file.name)
        file.close()
        Path(file.name).replace(target)


def named_for(path: str | os.PathLike[str], zipped: bool) -> Path:
    """Return the path to save a model at. A zip gains `.zip`, so that it cannot pass for an ONNX file."""
    if os.fspath(path).endswith(("/", os.sep)):  # which Path would drop
        raise InvalidInput(f"{os.fspath(path)!r} is a folder. Name a file.", "unwritable_file")
    path = Path(path).expanduser()
    return path.with_name(f"{path.name}.zip") if zipped and path.suffix != ".zip" else path


@contextmanager
def _draft_for(path: Path) -> Iterator[tuple[BinaryIO, Path]]:
    """Open a temporary file beside `path`. Yields it with the real path that it is to replace."""
    if path.exists() and not path.is_file():
        raise InvalidInput(f"{str(path)!r} is a folder or a device. Name a file.", "unwritable_file")
    target = Path(os.path.realpath(path))  # a link stays a link
    draft = target.with_name(f".onnxfit-{secrets.token_hex(6)}.part")
    try:
        with draft.open("xb") as file:
            yield file, target
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def _explaining_failures(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = "its folder does not exist" if isinstance(error, FileNotFoundError) else error.strerror
        raise InvalidInput(f"The file {str(path)!r} cannot be written: {cause}.", "unwritable_file") from None


def download_model(connection: Connection, model: Model, path: Path, on_progress: Callable[[int, int], None]) -> None:
    """Download a model to `path`, resuming after a broken connection, and check its hash."""
    digest = hashlib.sha256()
    backoff = connection.backoff()
    with replacing(path) as file:
        while (start := file.tell()) < model.size_bytes:
            headers = {"Accept-Encoding": "identity"}
            if start:
                headers["Range"] = f"bytes={start}-"
            try:
                with connection.open("GET", f"/v1/models/{model.id}/file", headers=headers) as response:
                    if response.status_code != httpx.codes.PARTIAL_CONTENT:  # a proxy may ignore the range
                        digest = hashlib.sha256()
                        file.truncate(file.seek(0))
                    for block in response.iter_bytes():
                        digest.update(block)
                        file.write(block)
                        on_progress(file.tell(), model.size_bytes)
                    break
            except (httpx.RequestError, Unavailable) as error:
                if file.tell() > start:
                    backoff = connection.backoff()  # it made progress, so the time for retries starts again
                backoff(error)
        if digest.hexdigest() != model.sha256:
            raise OnnxfitError(f"The download of {model.id} arrived damaged, so it was not saved.", "file_damaged")


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with TemporaryDirectory(prefix="onnxfit-") as folder:
        yield Path(folder)


def at_the_end_of(owner: object, clear_up: Callable[[], object]) -> Callable[[], object]:
    """Call `clear_up` once: by the function returned, when `owner` goes, or at exit. Never in a forked child."""
    process = os.getpid()
    return weakref.finalize(owner, lambda: os.getpid() == process and clear_up())
