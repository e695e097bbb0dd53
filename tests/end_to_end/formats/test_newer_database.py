import sqlite3
import subprocess
from contextlib import closing

import pytest

from onnxfit.settings import Settings
from onnxfit.store import Store
from tests.service import PROGRAM, environment


@pytest.mark.parametrize("arguments", [["serve"], ["backup", "copy"]], ids=lambda arguments: arguments[0])
def test_command_refuses_a_newer_database_and_changes_nothing(tmp_path, arguments):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    with Store(Settings(data_dir=tmp_path, database_url=None, storage_url=None)):
        pass
    with closing(sqlite3.connect(tmp_path / "onnxfit.db")) as database, database:
        database.execute("UPDATE alembic_version SET version_num = '9999'")
    before = contents()

    command = [PROGRAM, *arguments, "--data-dir", tmp_path]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True, timeout=300)

    assert done.returncode == 2
    (message,) = done.stderr.splitlines()
    assert message.startswith("onnxfit: The database has schema '9999', from a newer onnxfit")
    assert "Upgrade onnxfit" in message
    assert contents() == before
