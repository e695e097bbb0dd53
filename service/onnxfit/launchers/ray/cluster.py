"""The way into a Ray cluster. Ray is imported late here, as it is an extra, and reads its variables on import."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from onnxfit.errors import ClusterAway, InvalidInput, first_line, missing_extra
from onnxfit.schemas.job_protocol import ClusterSize

_SECONDS_TO_ANSWER = 10
_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it takes SIGTERM for a crash
    "RAY_COLOR_PREFIX": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_TRAIN_V2_ENABLED": "1",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # a folder for each run, which no one would remove
    "RAY_TRAIN_ENABLE_WORKER_STRUCTURED_LOGGING": "0",  # it prints what any library logs as information
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",  # which needs that logging
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
}


class RayHead:
    """Raises `InvalidInput` for what a person must put right, and `ClusterAway` for what may pass."""

    def __init__(self, address: str) -> None:
        if not all(map(find_spec, ("ray", "pandas"))):
            raise missing_extra("ONNXFIT_RAY_ADDRESS", "ray")
        os.environ.update(_VARIABLES)
        if token_path := os.environ.get("RAY_AUTH_TOKEN_PATH"):
            os.environ["RAY_AUTH_TOKEN_PATH"] = str(Path(token_path).absolute())  # `join` leaves this folder
        self._address = address
        self.name = f"The Ray cluster at {address}"

    def size(self) -> ClusterSize:
        """It asks the head directly, since Ray keeps a record and a log of everyone who joins."""
        nodes = [node.resources_total for node in self._live_nodes()]
        by_node = [(int(each.get("CPU", 0)), int(each.get("GPU", 0))) for each in nodes]
        return ClusterSize(sum(cpus for cpus, _ in by_node), sum(map(min, by_node)))

    def join(self, empty_folder: Path) -> None:
        """Make this process a driver. All that it starts in the cluster ends with it."""
        import ray

        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            # Ray would have the ranks import from the working directory, and in the main thread would take SIGTERM.
            with chdir(empty_folder), ThreadPoolExecutor(1) as pool:
                pool.submit(ray.init, self._address, logging_level="error", log_to_driver=True).result()
        except ConnectionError as error:
            raise ClusterAway(f"{self.name} could not be joined: {first_line(error)}.") from error
        signal.signal(signal.SIGTERM, on_sigterm)

    def _live_nodes(self) -> list[Any]:
        self._knock()
        from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
        from ray._private.services import find_node_ids
        from ray._raylet import GcsClient  # type: ignore[attr-defined]
        from ray.exceptions import AuthenticationError, RayError

        try:
            ensure_token_if_auth_enabled(create_token_if_missing=False)
            client = GcsClient(address=self._address)
            self._require_same_versions(client)
            nodes = client.get_all_node_info(timeout=_SECONDS_TO_ANSWER).values()
        except AuthenticationError:
            raise InvalidInput(
                f"{self.name} needs its token, and this worker has none or another. Set RAY_AUTH_MODE=token, and "
                "RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH, as on the cluster's nodes.",
                "ray_token_refused",
            ) from None
        except RayError as error:
            raise ClusterAway(f"{self.name} does not answer: {first_line(error)}.") from error
        live = [node for node in nodes if node.state == node.ALIVE]
        if not {node.node_id.hex() for node in live} & set(find_node_ids()):
            raise ClusterAway(
                f"{self.name} has no node on this machine, and a worker must run on one. Run `ray start "
                f"--address={self._address}` beside the worker, with `--num-cpus=0` to keep replicas off this machine."
            )
        return live

    def _knock(self) -> None:
        """Ray itself takes long to give up."""
        parts = urlsplit(f"//{self._address}")
        try:
            socket.create_connection((parts.hostname, parts.port or 0), _SECONDS_TO_ANSWER).close()
        except OSError as error:
            raise ClusterAway(f"{self.name} cannot be reached: {error.strerror or error}.") from error

    def _require_same_versions(self, client: Any) -> None:
        from ray._common.usage.usage_lib import get_cluster_metadata
        from ray._private.utils import check_version_info

        if theirs := get_cluster_metadata(client):
            try:
                check_version_info(theirs, "this worker")
            except RuntimeError:
                versions = f"Ray {theirs['ray_version']} on Python {theirs['python_version']}"
                raise InvalidInput(f"{self.name} runs {versions}, and a worker needs the very same.") from None
