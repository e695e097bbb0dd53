"""Hosts in network namespaces, on a bridge that leads only to the test's own servers."""

import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from tests.interfaces import network_interfaces


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


class Network:
    def __enter__(self):
        self._name, self._hosts, self._undo = f"ofit{secrets.token_hex(3)}", 0, ExitStack()
        taken = {each.address.rpartition(".")[0] for found in psutil.net_if_addrs().values() for each in found}
        self._subnet = secrets.choice(sorted({f"198.18.{number}" for number in range(256)} - taken))  # kept for tests
        self.address = f"{self._subnet}.1"
        if not shutil.which("ip"):
            pytest.skip("No worker is cut off: iproute2 is not installed")
        with self._undo:
            self._undo.enter_context(network_interfaces(changing=True))
            try:
                _ip("netns", "add", self._name)
                _ip("netns", "delete", self._name)
                _ip("link", "add", self._name, "type", "bridge")
            except subprocess.CalledProcessError as error:
                pytest.skip(f"No worker is cut off: that needs network namespaces ({error.stderr.decode().strip()})")
            self._undo.callback(_ip, "link", "delete", self._name)
            _ip("link", "set", self._name, "address", f"02:00:{secrets.token_bytes(4).hex(':')}")  # else it wanders
            _ip("address", "add", f"{self.address}/24", "dev", self._name)
            _ip("link", "set", self._name, "up")
            self._undo = self._undo.pop_all()
        return self

    def __exit__(self, *_):
        self._undo.close()

    def add_host(self):
        self._hosts += 1
        host = Host(f"{self._name}-{self._hosts}", f"{self._subnet}.{self._hosts + 1}")
        _ip("netns", "add", host.name)
        self._undo.callback(_ip, "netns", "delete", host.name)
        _ip("link", "add", host.name, "type", "veth", "peer", "name", "eth0", "netns", host.name)
        self._undo.callback(_ip, "link", "delete", host.name)
        _ip("link", "set", host.name, "master", self._name, "up")
        _ip("-netns", host.name, "address", "add", f"{host.address}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            _ip("-netns", host.name, "link", "set", device, "up")
        return host


class Host:
    def __init__(self, name, address):
        self.name, self.address = name, address
        self.within = ["ip", "netns", "exec", name]

    @contextmanager
    def cut_off(self):
        _ip("link", "set", self.name, "down")
        try:
            yield
        finally:
            _ip("link", "set", self.name, "up")
