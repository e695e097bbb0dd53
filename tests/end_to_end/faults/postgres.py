"""A PostgreSQL cluster of a test's own, which it may stop."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest


class Postgres:
    def __init__(self, also_on=None):
        """`also_on` is an address of this machine beside loopback, on a network of the test's own."""
        self._also_on = also_on

    def __enter__(self):
        found = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)]
        if not (initdb := next(filter(None, found), None)):
            pytest.skip("PostgreSQL's initdb was not found")
        self._programs = Path(initdb).parent
        self._owner = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
        self._folder = Path(tempfile.mkdtemp(prefix="onnxfit-postgres.", dir="/tmp"))  # $TMPDIR may be closed to it
        (self._folder / "password").write_text(password := secrets.token_hex())
        if self._owner:
            shutil.chown(self._folder, self._owner)
            shutil.chown(self._folder / "password", self._owner)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.url = f"postgresql://onnxfit:{password}@127.0.0.1:{self._port}/postgres"
        account = ["--username", "onnxfit", "--pwfile", "password", "--auth", "scram-sha-256"]
        self._run("initdb", *account, "--encoding", "UTF8", "--no-locale", "--no-sync")
        if self._also_on:
            with (self._folder / "data" / "pg_hba.conf").open("a") as rules:
                rules.write(f"host all all {self._also_on}/24 scram-sha-256\n")
        self._start()
        return self

    def __exit__(self, *_):
        if (self._folder / "data" / "postmaster.pid").exists():
            self._crash()
        shutil.rmtree(self._folder)

    @contextmanager
    def down(self):
        self._crash()
        try:
            yield
        finally:
            self._start()

    def _start(self):
        addresses = ",".join(filter(None, ["127.0.0.1", self._also_on]))
        options = f"-c listen_addresses={addresses} -c port={self._port} -c unix_socket_directories= -c fsync=off"
        self._run("pg_ctl", "start", "--log", "log", "--options", options)

    def _crash(self):
        self._run("pg_ctl", "stop", "--mode", "immediate")

    def _run(self, program, *arguments):
        command = [self._programs / program, *arguments, "--pgdata", "data"]
        subprocess.run(command, cwd=self._folder, user=self._owner, stdout=subprocess.DEVNULL, check=True)
