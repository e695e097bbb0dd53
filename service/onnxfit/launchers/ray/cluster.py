"""Connects to a Ray cluster. Ray is imported late here, since it is an extra, and reads its variables on import."""

import logging
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

from onnxfit.errors import ClusterUnavailable, InvalidInput, first_line, missing_extra
from onnxfit.schemas.job_protocol import ClusterSize

_CONNECT_SECONDS = 10
_JOIN_SECONDS = 40  # Ray itself looks for a node on this machine for a minute
_DRIVER_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it takes SIGTERM for a crash
    "RAY_COLOR_PREFIX": "0",
    "RAY_DEDUP_LOGS": "0",
}


class RayConnection:
    """Makes this process a Ray driver. All that it starts in the cluster ends with it.

    Raises `InvalidInput` for what a person must put right, and `ClusterUnavailable` for what may pass.
    """

    def __init__(self, address: str, empty_folder: Path) -> None:
        if not find_spec("ray"):
            raise missing_extra("ONNXFIT_RAY_ADDRESS", "ray")
        self.name = f"The Ray cluster at {address}"
        head = urlsplit(f"//{address}")
        try:
            socket.create_connection(
                (head.hostname, head.port or 0), _CONNECT_SECONDS
            ).close()  # Ray is slow to give up
        except OSError as error:
            raise ClusterUnavailable(f"{self.name} cannot be reached: {error.strerror or error}.") from error
        os.environ.update(_DRIVER_VARIABLES)
        if token_path := os.environ.get("RAY_AUTH_TOKEN_PATH"):
            os.environ["RAY_AUTH_TOKEN_PATH"] = str(Path(token_path).absolute())
        on_sigterm = signal.getsignal(signal.SIGTERM)
        with chdir(empty_folder):  # Ray puts the driver's working directory on every actor's import path
            self._join(address)
        signal.signal(signal.SIGTERM, on_sigterm)

    def size(self) -> ClusterSize:
        """How many replicas the live nodes hold. Each takes one CPU, and on GPUs also one GPU of the same node."""
        import ray

        try:
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        except ray.exceptions.RayError as error:
            raise ClusterUnavailable(f"{self.name} does not answer: {first_line(error)}.") from error
        counts = [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in nodes]
        return ClusterSize(on_cpus=sum(cpus for cpus, _ in counts), on_gpus=sum(map(min, counts)))

    def _join(self, address: str) -> None:
        import ray

        try:
            # In the main thread Ray would take over SIGTERM, which is how the supervisor asks a job to stop.
            ThreadPoolExecutor(1).submit(ray.init, address, logging_level=logging.ERROR).result(_JOIN_SECONDS)
        except ray.exceptions.AuthenticationError:
            raise InvalidInput(
                f"{self.name} needs its token, and this worker's is missing or wrong. Set RAY_AUTH_MODE=token, and "
                "RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH, as on the cluster's nodes.",
                "ray_token_refused",
            ) from None
        except TimeoutError:
            raise ClusterUnavailable(
                f"{self.name} seems to have no node on this machine, and a worker must run on one. Run `ray start "
                f"--address={address}` beside the worker, with `--num-cpus=0` to keep replicas off this machine."
            ) from None
        except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
            if "Version mismatch" in str(error):
                versions = " ".join(str(error).split())
                raise InvalidInput(f"{self.name} and this worker need the same Ray and Python. {versions}.") from None
            raise ClusterUnavailable(f"{self.name} could not be joined: {first_line(error)}.") from error
