"""A job's files on their way between the driver and the nodes, and the folders that hold them on a node."""

import os
import stat
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from onnxfit.errors import Unavailable
from onnxfit.launchers.relay import Message
from onnxfit.processes.inside import Returned
from onnxfit.schemas.job_protocol import Report, Retrained
from onnxfit.store.blobs.scratch import Scratch

_CHUNK_BYTES = 4 * 2**20
# Waits for its input to end, which it does when the rank dies. Then it kills the process group $1 and removes the
# folder $2. It runs in the background, since Ray kills a worker's own children.
_CLEANUP_SCRIPT = 'exec 3<&0; (read -r _ <&3; kill -s KILL -- "-$1"; rm -rf -- "$2") &'


def chunks_of(path: Path) -> Iterator[bytes]:
    """The file's content in pieces. An empty file gives one, so that it is still created at the other end."""
    with path.open("rb") as file:
        for _ in range(path.stat().st_size // _CHUNK_BYTES + 1):
            yield file.read(_CHUNK_BYTES)


def file_of(message: Message) -> Path | None:
    """The checkpoint or the model that a message hands over."""
    match message:
        case Report():
            return message.checkpoint
        case Returned(Retrained(model)):
            return model.path
    return None


def with_file(message: Message, path: Path) -> Message:
    """The same message, with `path` in place of the file that it hands over."""
    if isinstance(message, Report):
        return replace(message, checkpoint=path)
    assert isinstance(message, Returned)
    assert message.value
    return Returned(replace(message.value, model=replace(message.value.model, path=path)))


class RankFolders:
    """A rank's folders on its node. All but the cache end with this process, as do subprocesses like the compiler."""

    def __init__(self) -> None:
        root = _private_folder(Path(tempfile.gettempdir(), f"onnxfit-{os.getuid()}"))
        self.cache = Path(os.environ.get("ONNXFIT_CACHE_DIR") or root / "cache").expanduser().absolute()
        self._scratch = Scratch(root / "scratch")
        self._scratch.sweep(lambda _: None)  # what a power cut has left
        self.inputs = _private_folder(self._scratch.share / "inputs")
        self.work = _private_folder(self._scratch.share / "work")
        if os.getpgrp() != os.getpid():
            os.setpgid(0, 0)
        reading, _open_until_exit = os.pipe()
        command = ["sh", "-c", _CLEANUP_SCRIPT, "cleanup", str(os.getpid()), str(self._scratch.share)]
        nowhere = subprocess.DEVNULL
        subprocess.run(command, stdin=reading, stdout=nowhere, stderr=nowhere, start_new_session=True, check=True)
        os.close(reading)


def _private_folder(path: Path) -> Path:
    """Make a folder that only this user can enter. Its name can be guessed, and it holds code that jobs run."""
    path.mkdir(mode=0o700, exist_ok=True)
    status = path.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise Unavailable(f"{path} on a Ray node is not private to Ray's user. Remove it, or give the node a TMPDIR.")
    return path
