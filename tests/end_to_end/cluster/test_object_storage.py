"""Files in a bucket: how they get there, come back and go, and what the store's failures mean."""

import hashlib
import os
import socket
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from pydantic import ValidationError

from onnxfit.errors import Conflict, InvalidInput, StorageUnreachable
from onnxfit.settings import Settings
from onnxfit.store.backup import back_up, restore_from
from onnxfit.store.blobs.bucket import PART_BYTES, Bucket
from onnxfit.store.catalog import inputs, models
from tests.end_to_end.cluster.seaweed import BUCKET, PORTS
from tests.end_to_end.operations.test_backup import everything, fill


def read(bench, id):
    with bench.store.scratch.place() as folder:
        return bench.store.files.checked_path(bench.do(inputs.file_of, id), id, folder).read_bytes()


def delete(bench, id):
    bench.do(models.delete, id)
    bench.store.files.collect()


@pytest.mark.parametrize("size", [0, 5, PART_BYTES, 2 * PART_BYTES + 1])
def test_file_is_stored_once_reaches_another_host_and_goes_with_its_last_user(host, prefix, size):
    a, b, content = host("a"), host("b"), os.urandom(size)

    first, second = a.model(content), a.model(content)
    assert read(b, first) == content
    ((name, tag),) = prefix.objects().items()
    assert hashlib.sha256(content).hexdigest() in name
    assert ("-" in tag) == (size > PART_BYTES)  # the mark of an upload in parts

    delete(a, first)
    assert len(prefix.objects()) == 1
    delete(b, second)
    assert not prefix.objects()
    assert not list(b.settings.storage_folder.glob("cache/*/[0-9a-f][0-9a-f][0-9a-f]*"))


def test_large_file_is_never_held_in_memory(prefix, tmp_path, monkeypatch):
    monkeypatch.setattr("onnxfit.store.blobs.bucket._PARTS_AT_ONCE", 1)
    bucket, size = Bucket(prefix.url, 60), 12 * PART_BYTES
    with (tmp_path / "large").open("wb") as file:
        file.truncate(size)
    assert not bucket.has_any("files")

    tracemalloc.start()
    try:
        bucket.upload(tmp_path / "large", "large")
        assert sum(map(len, bucket.blocks("large", size))) == size
        assert tracemalloc.get_traced_memory()[1] < size * 2 / 3
    finally:
        tracemalloc.stop()


def test_upload_that_breaks_off_leaves_no_object_and_no_parts(host, prefix, monkeypatch):
    bench, send = host("a"), Bucket._send

    def failing_later(*arguments, **options):
        if options.get("PartNumber") == 2:
            raise StorageUnreachable("Gone.")
        return send(*arguments, **options)

    monkeypatch.setattr(Bucket, "_send", failing_later)
    with pytest.raises(StorageUnreachable):
        bench.model(bytes(PART_BYTES + 1))

    assert not prefix.objects()
    assert not prefix.s3.list_multipart_uploads(BUCKET)


def test_upload_that_arrives_after_it_was_given_up_is_removed(host, prefix, monkeypatch):
    bench, upload, names = host("a"), Bucket.upload, []

    def timing_out(bucket, file, name):
        names.append(name)
        raise StorageUnreachable("No answer.")

    monkeypatch.setattr(Bucket, "upload", timing_out)
    with pytest.raises(StorageUnreachable):
        bench.model(b"late")
    monkeypatch.setattr(Bucket, "upload", upload)
    id = bench.model(b"late")
    prefix.s3.pipe(f"{prefix.url}/{names[0]}", b"late")
    assert len(prefix.objects()) == 2

    bench.store.sweep()

    assert len(prefix.objects()) == 1
    assert read(host("b"), id) == b"late"


@pytest.mark.parametrize("left", [b"weighty", b"w", b"", None])
def test_damaged_object_is_refused_and_a_new_upload_mends_it(host, prefix, left):
    a, b = host("a"), host("b")
    id = a.model(b"weights")
    (name,) = prefix.objects()
    prefix.s3.rm_file(name) if left is None else prefix.s3.pipe(name, left)

    with pytest.raises(Conflict, match=f"{id} is damaged"):
        read(b, id)

    a.model(b"weights")
    assert read(b, id) == b"weights"


def test_store_that_never_answers_is_an_outage_and_deletes_catch_up(host, seaweed, prefix):
    a = host("a")
    kept, doomed = a.model(b"kept"), a.model(b"doomed")
    b = host("b", storage_seconds=2)

    with seaweed.frozen(), ThreadPoolExecutor() as pool:
        tries = [pool.submit(read, b, kept), pool.submit(b.model, b"new"), pool.submit(b.store.check)]
        delete(b, doomed)
        for each in tries:
            with pytest.raises(StorageUnreachable, match="no answer in time"):
                each.result()

    a.store.sweep()
    assert len(prefix.objects()) == 1
    assert read(b, kept) == b"kept"


def test_bucket_that_vanishes_is_an_outage_and_is_not_made_anew(host, prefix):
    prefix.s3.mkdir("vanishing")
    a, b = (host(name, storage_url="s3://vanishing") for name in "ab")
    id = a.model()
    prefix.s3.rm(prefix.s3.find("vanishing"))
    prefix.s3.rmdir("vanishing")

    for action in (lambda: read(b, id), lambda: b.model(b"new"), b.store.check):
        with pytest.raises(StorageUnreachable, match="NoSuchBucket"):
            action()


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "a-wrong-secret"}, "SignatureDoesNotMatch"),
        ({"AWS_ACCESS_KEY_ID": "a-wrong-key"}, "InvalidAccessKeyId"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "NoCredentialsError"),
        ({"AWS_ENDPOINT_URL": "a wrong url"}, "Check AWS_ENDPOINT_URL"),
    ],
)
def test_wrong_variables_are_named_at_the_start(host, monkeypatch, variables, cause):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    with pytest.raises(StorageUnreachable, match=cause) as refusal:
        host("a")

    assert "wrong" not in refusal.value.detail


def test_closed_port_missing_bucket_other_prefix_and_missing_extra_are_named(host, prefix, monkeypatch):
    host("a")
    with pytest.raises(StorageUnreachable, match="NoSuchBucket"):
        host("b", storage_url="s3://missing")
    with pytest.raises(StorageUnreachable, match="other/id does not hold this database's id"):
        host("b", storage_url=f"{prefix.url}/other")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(StorageUnreachable, match="EndpointConnectionError"):
            host("b")
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(InvalidInput, match=r"pip install '\.\[s3\]'"):
        host("b")


@pytest.mark.parametrize("url", ["s3://", "s3:/b", "s3://key:secret@bucket", "s3://bucket/a/../b", "s3://bucket?x=1"])
def test_malformed_url_is_refused(url):
    with pytest.raises(ValidationError, match="s3://BUCKET/PREFIX"):
        Settings(storage_url=url)


def test_first_id_that_is_offered_stays(prefix):
    bucket = Bucket(prefix.url, 60)
    for id in (b"first", b"second"):
        bucket.create("id", id)
    assert prefix.s3.cat(f"{prefix.url}/id") == b"first"


def test_backup_moves_a_service_into_a_bucket_and_out_again(host, prefix, tmp_path):
    def place(name, storage_url):
        return {"database_url": f"sqlite:///{tmp_path / name}.db", "storage_url": storage_url}

    fill(source := host("old", **place("old", None)))
    source.do(lambda tx: tx.exec_driver_sql("UPDATE jobs SET status = 'cancelled' WHERE status = 'running'"))
    expected = everything(source)

    for name, url in (("cluster", prefix.url), ("laptop", None)):
        back_up(source.settings, tmp_path / f"for-{name}")
        restore_from(Settings(data_dir=tmp_path / name, **place(name, url)), tmp_path / f"for-{name}")
        source = host(name, **place(name, url))
        assert everything(source) == expected

    with pytest.raises(Conflict, match=f"{prefix.url} holds files"):
        restore_from(Settings(data_dir=tmp_path / "x", **place("x", prefix.url)), tmp_path / "for-laptop")
    prefix.s3.rm_file(min(prefix.objects()))
    with pytest.raises(InvalidInput, match=f"{prefix.url}/files/.* is missing"):
        back_up(Settings(data_dir=tmp_path / "x", **place("cluster", prefix.url)), tmp_path / "incomplete")


def test_store_of_compose_wants_its_password_and_keeps_its_other_ports_on_loopback(seaweed):
    listening = {
        tuple(each.laddr)
        for process in seaweed.process.children()
        for each in process.net_connections()
        if each.status == psutil.CONN_LISTEN
    }
    assert listening == {("127.0.0.1", seaweed.port + number) for number in range(PORTS)}
    assert httpx.get(f"{seaweed.variables['AWS_ENDPOINT_URL']}/{BUCKET}", trust_env=False).status_code == 403
