"""A network that loses, cuts and damages answers."""

import pytest

import onnxfit
from tests import models
from tests.client.proxy import proxy_to


def lost(_):
    return b""


def cut_in_half(raw):
    return raw[: len(raw) // 2]


def bad_gateway(_):
    return b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 6\r\nConnection: close\r\n\r\n<html>"


@pytest.fixture
def proxy(service):
    with proxy_to(service.url) as proxy:
        yield proxy


@pytest.fixture
def shaky(proxy):
    with onnxfit.Client(proxy.url, key="", progress=False) as client:
        yield client
    assert not proxy.faults


def test_job_whose_answers_are_lost_is_created_once_and_deleted_without_an_error(proxy, shaky, client):
    proxy.faults += [("POST", lost), ("POST", bad_gateway), ("DELETE", lost)]

    job = shaky.wait(shaky.submit(models.mlp(), models.regression(), name="only once", epochs=1, compile="off"))

    assert [each.id for each in client.jobs() if each.spec.name == "only once"] == [job.id]
    shaky.delete(job)
    assert job.id not in [each.id for each in client.jobs()]


def test_events_and_a_download_go_on_where_they_were_cut(proxy, shaky, client, tmp_path):
    spec = {"optimizer": {"learning_rate": 0.01}, "epochs": 60, "compile": "off"}
    job = client.wait(client.submit(models.mlp(), models.regression(), **spec))
    proxy.faults += [("/events", cut_in_half), ("/file", cut_in_half), ("/file", cut_in_half)]

    assert list(shaky.events(job)) == list(client.events(job))
    assert shaky.download(job, tmp_path / "a").read_bytes() == client.download(job, tmp_path / "b").read_bytes()

    assert sum("Last-Event-ID" in headers for _, headers in proxy.seen) == 1
    assert sum("Range" in headers for _, headers in proxy.seen) == 2


def test_damaged_download_leaves_the_old_file_and_nothing_else(proxy, shaky, client, tmp_path):
    (path := tmp_path / "model.onnx").write_text("old")
    proxy.faults.append(("/file", lambda raw: raw[:-1] + bytes([raw[-1] ^ 1])))

    with pytest.raises(onnxfit.OnnxfitError, match="arrived damaged"):
        shaky.download(client.upload_model(models.mlp()), path)

    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("model.onnx", "old")]


def test_retries_end(proxy):
    proxy.faults += [("GET", bad_gateway)] * 100

    with pytest.raises(onnxfit.Unavailable, match="answered 502 Bad Gateway"):
        list(onnxfit.Client(proxy.url, retry_seconds=0.5).jobs())

    assert 2 <= len(proxy.seen) <= 3


def test_answer_from_something_else_is_named(proxy, shaky):
    proxy.faults.append(("GET", lambda _: b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\n<html>"))

    with pytest.raises(onnxfit.OnnxfitError, match=f"The answer from {proxy.url} is not one that onnxfit"):
        list(shaky.jobs())
