"""A real Ray cluster of two nodes with one CPU each. It needs a token, and contacts nothing beyond loopback."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.service import environment, eventually, is_gone

# Ray finds its own address by the route to 8.8.8.8, in places even if it was given one. With this it takes loopback.
NO_ROUTE_PROBE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# `ray start` itself cannot join a cluster with that variable, so it is told its address, and passes the variable on.
_RAY_START = f"""
import os, sys
from ray._private import services
from ray.scripts.scripts import main
services.node_ip_address_from_perspective = lambda address=None: os.environ["NODE_ADDRESS"]
os.environ.update({NO_ROUTE_PROBE})
sys.exit(main())
"""


def free_port(host):
    with socket.create_server((host, 0)) as server:
        return server.getsockname()[1]


class Node:
    def __init__(self, cluster, number, *options, **own_variables):
        self.host, self.folder = f"127.0.0.{number}", Path(tempfile.mkdtemp(prefix="", dir=cluster.folder))
        # Even with usage statistics off, a head asks the clouds' metadata servers unless it has this file, and
        # reports that they are off unless the address for that is none.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "none"}
        quiet["RES_OPTIONS"] = "attempts:0"  # torch would ask the name server about the nodes' addresses
        own = {"HOME": str(self.folder), "TMPDIR": str(self.folder), "NODE_ADDRESS": self.host}
        variables = environment(cache_dir=cluster.cache_dir) | cluster.token | quiet | own | own_variables
        variables["RAY_worker_niceness"] = "0"  # or other tests would starve the ranks
        variables = {name: value for name, value in variables.items() if name not in NO_ROUTE_PROBE}
        command = [
            *(sys.executable, "-c", _RAY_START, "start", "--block", "--disable-usage-stats", *options),
            *(f"--node-ip-address={self.host}", f"--temp-dir={self.folder}", f"--object-store-memory={200 * 2**20}"),
            *("--num-cpus=1", "--num-gpus=0", '--resources={"TPU": 0}'),  # for TPUs it would ask a metadata server
            *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
        ]
        self.log = self.folder / "log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, env=variables | {"PYTHONUNBUFFERED": "1"}, stdout=log, stderr=log, start_new_session=True
            )

    def wait_until_up(self):
        eventually(lambda: "Ray runtime started" in self.log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()

    def processes(self):
        """All that are in the session that it was started in, even if their parent has died."""
        found = []
        for process in psutil.process_iter():
            with suppress(ProcessLookupError):
                if os.getsid(process.pid) == self.process.pid and not is_gone(process):
                    found.append(process)
        return found

    def named(self, *starts):
        found = []
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                if process.name().startswith(starts) or " ".join(process.cmdline()).startswith(starts):
                    found.append(process)
        return found

    def scratch_files(self):
        shares = self.folder.glob("onnxfit-*/scratch/process-*")
        return [Path(folder, name) for share in shares for folder, _, names in os.walk(share) for name in names]

    def kill(self):
        while processes := self.processes():
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()


class RayCluster:
    def __init__(self, cache_dir):
        self.cache_dir, self.nodes = cache_dir, []
        self.folder = Path(tempfile.mkdtemp(prefix="r", dir="/tmp"))  # the path of a socket must be short
        self.token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self.port = free_port("127.0.0.2")
        self.address = f"127.0.0.2:{self.port}"

    def start(self):
        self._add(2, "--head", f"--port={self.port}", "--include-dashboard=false")
        self.add_node()

    def add_node(self, number=3, **variables):
        self._add(number, f"--address={self.address}", **variables)

    def replicas(self):
        """Each with its node, in the order of the nodes."""
        return [(each, node) for node in self.nodes for each in node.named("ray::RankActor")]

    def actors(self):
        """Every process that Ray runs for a job. It also keeps idle workers, and agents of its own."""
        kinds = ("ray::RankActor", "ray::host_and_code")
        return [process for node in self.nodes for process in node.named(*kinds)]

    def wait_until_nothing_is_left(self):
        eventually(lambda: not self.actors() and not any(node.scratch_files() for node in self.nodes), 90)

    def close(self):
        for node in reversed(self.nodes):
            node.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _add(self, number, *options, **variables):
        self.nodes.append(node := Node(self, number, *options, **variables))
        node.wait_until_up()
