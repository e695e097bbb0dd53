import subprocess
import threading
from contextlib import contextmanager

import onnx
import pytest

from tests import models
from tests.service import PROGRAM, environment


class Shell:
    """A user's folder, with `model.onnx` and `data.csv`, whose column `kind` has three classes."""

    def __init__(self, folder, url):
        self.folder, self.cache = folder / "work", folder / "cache" / "onnxfit"
        self.variables = environment(url=url) | {"XDG_CACHE_HOME": str(self.cache.parent)}
        self.data = models.classification(features=4)
        self.folder.mkdir()
        onnx.save(models.mlp((4, 8, 3), "Softmax"), self.folder / "model.onnx")
        rows = [",".join(map(str, [*x, kind])) for x, kind in zip(*self.data.values(), strict=True)]
        (self.folder / "data.csv").write_text("\n".join(["a,b,c,d,kind", *rows]))

    @contextmanager
    def start(self, *arguments, **streams):
        """With SIGINT ignored, as a script's background job has it. One that never ends is stopped."""
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        command = ["sh", "-c", 'trap "" INT; exec "$@"', "sh", PROGRAM, *arguments]
        with subprocess.Popen(command, cwd=self.folder, env=self.variables, text=True, **streams) as process:
            (watchdog := threading.Timer(240, process.terminate)).start()
            try:
                yield process
                process.wait()
            finally:
                watchdog.cancel()
                process.terminate()

    def run(self, *arguments, code=0):
        """Its standard output and its standard error."""
        with self.start(*arguments) as process:
            out, err = process.communicate()
        assert (process.returncode, "Traceback" in err) == (code, False), err
        return out, err

    def files(self):
        return sorted(each.name for each in self.folder.iterdir())


@pytest.fixture
def shell(tmp_path, service):
    """With the shared service in ONNXFIT_URL."""
    return Shell(tmp_path, service.url)


@pytest.fixture
def alone(tmp_path):
    return Shell(tmp_path, "")
