"""Where a rank keeps its files on its node."""

import os
import stat
import subprocess
import tempfile
from pathlib import Path

from onnxfit.errors import Unavailable
from onnxfit.store.blobs.scratch import Scratch

# Its input ends when the rank does. It runs in the background, since Ray kills a worker's own children.
_JANITOR = 'exec 3<&0; (read -r _ <&3; kill -s KILL -- "-$1"; rm -rf -- "$2") &'


class Folders:
    """They last as long as this process. So do its subprocesses, such as the compiler."""

    def __init__(self) -> None:
        root = _private_folder(Path(tempfile.gettempdir(), f"onnxfit-{os.getuid()}"))
        self.cache = Path(os.environ.get("ONNXFIT_CACHE_DIR") or root / "cache").expanduser().absolute()
        self._scratch = Scratch(root / "scratch")
        self._scratch.sweep(lambda _: None)  # what a power cut has left
        self.inputs, self.work = (_private_folder(self._scratch.share / name) for name in ("inputs", "work"))
        if os.getpgrp() != os.getpid():
            os.setpgid(0, 0)
        reading, _held_for_life = os.pipe()
        command = ["sh", "-c", _JANITOR, "janitor", str(os.getpid()), str(self._scratch.share)]
        nowhere = subprocess.DEVNULL
        subprocess.run(command, stdin=reading, stdout=nowhere, stderr=nowhere, start_new_session=True, check=True)
        os.close(reading)


def _private_folder(path: Path) -> Path:
    """Its name can be guessed, and it holds code that jobs run."""
    path.mkdir(mode=0o700, exist_ok=True)
    found = path.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise Unavailable(f"{path} on a Ray node is not private to Ray's user. Remove it, or give the node a TMPDIR.")
    return path
