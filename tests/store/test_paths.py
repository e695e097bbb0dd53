"""Folders whose names would mean something else in a URL."""

import os
import shutil
import sqlite3
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from pydantic import ValidationError

from onnxfit.errors import Conflict, InvalidInput
from onnxfit.settings import Settings
from onnxfit.store import Store, open_database
from onnxfit.store.backup import back_up, restore_from
from onnxfit.store.catalog import keys

MISPLACED = [("why? one", "why"), ("My%20Data", "My Data/onnxfit.db"), ("a%20b?/data", "a b")]
KEEP_OPEN = """
import sqlite3, sys
database = sqlite3.connect(sys.argv[1], isolation_level=None)
database.execute("UPDATE access_keys SET name = 'only in the WAL'")
print(flush=True)
input()
"""


def settings_of(folder, **others):
    return Settings(**{"data_dir": folder, "database_url": None, "storage_url": None} | others)


def make(folder, key, *, served=True, then_move_to=None, **others):
    """A data directory with a key. `then_move_to` is where 0.1.0 would have put its database."""
    settings = settings_of(folder, **others)
    if served:
        with Store(settings):
            pass
    database = open_database(settings)
    with database.write() as tx:
        keys.create(tx, "team", key)
    database.engine.dispose()
    if then_move_to:
        then_move_to.parent.mkdir(exist_ok=True)
        (folder / "onnxfit.db").rename(then_move_to)
    return folder


def keys_of(folder, **others):
    with Store(settings_of(folder, **others)) as store, store.database.read() as tx:
        return [key.name for key in keys.every(tx)]


def databases_in(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path for path in files if path.read_bytes().startswith(b"SQLite") or path.name.endswith(("-wal", "-shm"))}


@contextmanager
def old_process_on(database):
    command = [sys.executable, "-c", KEEP_OPEN, database]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield
        process.kill()


@pytest.mark.parametrize("name", ["why? one", "My%20Data", "50% #1", "%00?timeout=x", os.fsdecode(b"caf\xe9 *[")])
def test_database_backup_and_restored_copy_stay_in_their_folders(name, tmp_path):
    data, backup, restored = (tmp_path / role / name for role in ("data", "backup", "restored"))

    back_up(settings_of(make(data, "mine")), backup)
    restore_from(settings_of(restored), backup)

    assert keys_of(restored) == ["mine"]
    assert databases_in(tmp_path) == {data / "onnxfit.db", backup / "database.sqlite", restored / "onnxfit.db"}


def test_parent_of_a_link_is_the_one_that_the_system_means(tmp_path):
    (tmp_path / "disk" / "inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to("disk/inner")
    folder = make(tmp_path / "link" / ".." / "data", "mine", then_move_to=tmp_path / "data" / "onnxfit.db")

    assert keys_of(folder) == ["mine"]
    assert databases_in(tmp_path) == {tmp_path / "disk" / "data" / "onnxfit.db"}


@pytest.mark.parametrize("mark", ["?", "#"])
def test_storage_url_is_not_cut_short(mark):
    with pytest.raises(ValidationError, match="ends the path of this URL at '/srv/a'"):
        Settings(storage_url=f"file:///srv/a{mark}1")
    assert Settings(storage_url=f"/srv/a{mark}%20").storage_folder == Path(f"/srv/a{mark}%20")


@pytest.mark.parametrize("path", ["why? one/my.db", "why?a=b/my.db", "why?.db"])
def test_database_url_is_not_cut_short(path, tmp_path):
    with pytest.raises(InvalidInput, match=r"has a \? in its path"):
        open_database(settings_of(tmp_path, database_url=f"sqlite:///{tmp_path}/{path}"))
    assert databases_in(tmp_path) == set()


@pytest.mark.parametrize(("name", "place"), MISPLACED)
def test_misplaced_database_is_moved_with_its_wal_once_no_process_has_it_open(name, place, tmp_path):
    folder = make(tmp_path / name, "mine", then_move_to=tmp_path / place)

    with old_process_on(tmp_path / place), pytest.raises(Conflict, match="another process has it open"):
        keys_of(folder)
    assert (tmp_path / f"{place}-wal").stat().st_size
    assert databases_in(folder) == set()

    assert keys_of(folder) == ["only in the WAL"]
    assert databases_in(tmp_path) == {folder / "onnxfit.db"}
    assert stat.S_IMODE((folder / "onnxfit.db").stat().st_mode) == 0o600


def test_database_that_has_only_keys_is_moved_if_no_other_folder_leads_to_it(tmp_path):
    folder = make(tmp_path / "why? one", "mine", served=False, then_move_to=tmp_path / "why")

    assert keys_of(folder) == ["mine"]
    assert databases_in(tmp_path) == {folder / "onnxfit.db"}


def test_several_may_start_at_once(tmp_path):
    folder = make(tmp_path / "why? one", "mine", then_move_to=tmp_path / "why")

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(keys_of, [folder] * 4)) == [["mine"]] * 4
    assert not (tmp_path / "why").exists()


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="needs a second file system")
def test_data_directory_may_be_on_another_file_system(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        (folder := tmp_path / "why? one").symlink_to(elsewhere)
        shutil.move(make(folder, "mine") / "onnxfit.db", tmp_path / "why")

        assert keys_of(folder) == ["mine"]
        assert not (tmp_path / "why").exists()


def test_backup_and_restore_see_a_misplaced_database(tmp_path):
    back_up(settings_of(make(tmp_path / "a?", "saved", then_move_to=tmp_path / "a")), tmp_path / "backup")
    target = make(tmp_path / "b?", "present", then_move_to=tmp_path / "b")

    with pytest.raises(Conflict, match="not empty"):
        restore_from(settings_of(target), tmp_path / "backup")
    restore_from(settings_of(tmp_path / "new"), tmp_path / "backup")

    assert (keys_of(tmp_path / "new"), keys_of(target)) == (["saved"], ["present"])


@pytest.mark.parametrize(("served", "exists"), [(True, True), (True, False), (False, False)])
def test_neighbour_keeps_its_own_database(served, exists, tmp_path):
    neighbour, folder = make(tmp_path / "My Data", "theirs", served=served), tmp_path / "My%20Data"
    if exists:
        folder.mkdir()

    assert (keys_of(folder), keys_of(folder), keys_of(neighbour)) == ([], [], ["theirs"])


def test_copy_of_a_neighbour_has_its_own_database(tmp_path):
    copy = shutil.copytree(neighbour := make(tmp_path / "My Data", "both"), tmp_path / "My%20Data")

    assert keys_of(make(copy, "mine")) == ["mine", "both"]
    assert keys_of(neighbour) == ["both"]


@pytest.mark.parametrize("is_sqlite", [False, True])
def test_file_of_another_program_is_left_alone(is_sqlite, tmp_path):
    (folder := tmp_path / "why? one").mkdir()
    if is_sqlite:
        with closing(sqlite3.connect(tmp_path / "why")) as other:
            other.execute("CREATE TABLE notes (text)")
    else:
        (tmp_path / "why").write_text("Because. " * 100)
    before = (tmp_path / "why").read_bytes()

    assert keys_of(folder) == []
    assert (tmp_path / "why").read_bytes() == before


@pytest.mark.parametrize(("name", "place"), [*MISPLACED[:2], ("a?/data", "a")])
def test_database_that_may_be_anothers_is_left_to_a_person(name, place, tmp_path):
    folder = make(tmp_path / name, "whose", served=False, then_move_to=tmp_path / place)
    (tmp_path / "why? two").mkdir()

    with pytest.raises(Conflict, match=r"may be that of .* or that of .* touch .*onnxfit\.db"):
        keys_of(folder)
    assert databases_in(tmp_path) == {tmp_path / place}

    (folder / "onnxfit.db").touch()
    assert keys_of(folder) == []
    assert (tmp_path / place).exists()


def test_storage_that_both_may_use_proves_nothing(tmp_path):
    shared = {"storage_url": str(tmp_path / "storage")}
    neighbour = make(tmp_path / "My Data", "theirs", **shared)
    (tmp_path / "My%20Data").mkdir()

    with pytest.raises(Conflict, match="may be that of"):
        keys_of(tmp_path / "My%20Data", **shared)
    assert keys_of(neighbour, **shared) == ["theirs"]


def test_neither_of_two_databases_is_chosen(tmp_path):
    folder = make(tmp_path / "why? one", "mine")
    shutil.copy(folder / "onnxfit.db", tmp_path / "why")

    with pytest.raises(Conflict, match=r"Both .*why and .*onnxfit\.db' are databases of"):
        keys_of(folder)
    assert databases_in(tmp_path) == {tmp_path / "why", folder / "onnxfit.db"}
