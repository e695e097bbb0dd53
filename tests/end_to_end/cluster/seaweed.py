"""A real S3-compatible store on loopback, started as Compose starts it."""

import os
import random
import secrets
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import s3fs

from tests.service import eventually

SCRIPT = Path(__file__).parents[3] / "docker" / "storage.sh"
BUCKET = "onnxfit"
PORTS = 9


class Seaweed:
    def __init__(self, folder):
        if not (shutil.which("weed") and shutil.which("socat")):
            pytest.skip("Object storage is not tested: put SeaweedFS's weed (from conda-forge) and socat on the PATH")
        self.folder, self.port = folder, _free_ports()
        # With all of these, botocore asks no other server for anything.
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "onnxfit",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(),
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "BOTO_CONFIG": os.devnull,
        }

    def __enter__(self):
        with (self.folder / "log").open("ab") as log:
            self.process = psutil.Popen(
                [SCRIPT, self.folder, BUCKET, "127.0.0.1", str(self.port)],
                env={"PATH": os.environ["PATH"], **self.variables},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            eventually(self._is_ready)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    @contextmanager
    def frozen(self):
        """It takes connections and answers nothing, as behind a network that drops packets."""
        os.killpg(self.process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.killpg(self.process.pid, signal.SIGCONT)

    @contextmanager
    def also_on(self, address):
        """Yields the endpoint on a network of the test's own."""
        command = ["socat", f"TCP-LISTEN:{self.port},bind={address},fork,nodelay", f"TCP:127.0.0.1:{self.port},nodelay"]
        with subprocess.Popen(command, start_new_session=True) as forwarder:
            try:
                yield f"http://{address}:{self.port}"
            finally:
                os.killpg(forwarder.pid, signal.SIGKILL)

    def _is_ready(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True


class Prefix:
    """One test's part of the bucket, seen past onnxfit."""

    def __init__(self):
        self.url = f"s3://{BUCKET}/{secrets.token_hex(4)}/files-of-a-test"
        client = {"request_checksum_calculation": "when_required"}
        self.s3 = s3fs.S3FileSystem(config_kwargs=client, use_listings_cache=False, skip_instance_cache=True)

    def objects(self):
        """Each one's ETag."""
        found = self.s3.find(f"{self.url}/files", detail=True)
        return {name: about["ETag"] for name, about in found.items() if about["type"] == "file"}


def _free_ports():
    """The first of a run, below those that the system hands out."""
    while True:
        first = random.SystemRandom().randrange(20_000, 30_000)
        with suppress(OSError), ExitStack() as probes:
            for port in range(first, first + PORTS):
                probes.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
