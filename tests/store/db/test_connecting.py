"""Databases that are old, or set up in another way than ours."""

import sqlite3

import pytest
import sqlalchemy as sa

from onnxfit.errors import InvalidInput
from onnxfit.settings import Settings
from onnxfit.store import Store
from onnxfit.store.catalog import models
from onnxfit.store.db.database import Database
from onnxfit.store.db.outages import outage_of
from tests.store.conftest import Bench

on_postgresql = pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)


def shown(url, *names):
    with Database(url, lease_seconds=7).read() as tx:
        return [tx.exec_driver_sql(f"SHOW {name}").scalar() for name in names]


def test_old_sqlite_is_refused_before_anything_is_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")

    with pytest.raises(InvalidInput, match=r"needs SQLite 3\.35 or later, and this Python has 3\.34\.1"):
        Store(Settings(data_dir=tmp_path, database_url=None, storage_url=None))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "statement", ["SELEC 1", "SELECT * FROM absent", f"SELECT 1{', 1' * 3000}"], ids=["syntax", "table", "size"]
)
def test_bad_statement_is_no_outage(database_url, statement):
    with pytest.raises(sa.exc.DBAPIError) as failure, Database(database_url).read() as tx:
        tx.exec_driver_sql(statement)

    assert outage_of(failure.value) is None


def test_locked_sqlite_is_an_outage(tmp_path):
    one, other = (Database(f"sqlite:///{tmp_path}/test.db?timeout=0.01") for _ in range(2))

    with one.write(), pytest.raises(sa.exc.OperationalError) as failure, other.write():
        pass

    assert outage_of(failure.value).status == 503


@on_postgresql
def test_options_of_the_url_and_of_the_environment_add_to_ours(database_url, monkeypatch):
    names = ("idle_in_transaction_session_timeout", "work_mem", "lock_timeout", "tcp_keepalives_count")
    monkeypatch.setenv("PGOPTIONS", "-c work_mem=5MB -c lock_timeout=1s")
    assert shown(database_url, *names) == ["7s", "5MB", "1s", "4"]

    url = f"{database_url}?options=-c%20lock_timeout%3D2s&options=-ctcp_keepalives_count%3D9"
    assert shown(url, *names) == ["7s", "5MB", "2s", "9"]


@on_postgresql
def test_connect_timeout_of_the_environment_counts(database_url, monkeypatch):
    monkeypatch.setenv("PGCONNECT_TIMEOUT", "33")

    with Database(database_url).read() as tx:
        assert tx.connection.driver_connection.info.get_parameters()["connect_timeout"] == "33"


@on_postgresql
def test_sql_ascii_database_keeps_any_text(database_url, tmp_path):
    url, name = sa.make_url(database_url), "größe 模型 🙂"
    server = sa.create_engine(url.set(database="postgres"), isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    with server.connect() as admin:
        admin.exec_driver_sql(f"DROP DATABASE {url.database}")
        admin.exec_driver_sql(f"CREATE DATABASE {url.database} TEMPLATE template0 ENCODING 'SQL_ASCII' LOCALE 'C'")
    settings = Settings(database_url=database_url, storage_url=str(tmp_path))

    with Store(settings) as store:
        bench = Bench(store, settings)
        model_id = bench.model()
        bench.do(lambda tx: tx.execute(sa.text("UPDATE models SET name = :name"), {"name": name}))
        job_id = bench.submit(model_id, name=name)

        assert bench.claim().job_id == job_id
        assert (bench.do(models.get, model_id).name, bench.job(job_id).spec.name) == (name, name)
