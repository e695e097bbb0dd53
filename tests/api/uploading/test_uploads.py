import hashlib
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from uuid import uuid4

import numpy as np
import onnx
import pytest

from tests import models
from tests.service import Service, as_bytes, expect, refusal

MODEL = as_bytes(models.mlp())
DATA = as_bytes(models.regression())


def unique_data():
    return {"X": np.random.default_rng().normal(size=(8, 2)).astype(np.float32)}


def multipart(disposition, ending=b"\r\n--b--\r\n"):
    body = b"--b\r\nContent-Disposition: form-data; " + disposition + b"\r\n\r\n" + MODEL + ending
    return {"content": body, "headers": {"Content-Type": "multipart/form-data; boundary=b"}}


def test_model_comes_back_as_it_was_uploaded(service):
    model = service.upload_model(MODEL)

    download = expect(service.http.get(f"/v1/models/{model['id']}/file"), 200)

    assert download.content == MODEL
    assert (model["sha256"], model["size_bytes"]) == (hashlib.sha256(MODEL).hexdigest(), len(MODEL))
    assert download.headers["etag"] == f'"{model["sha256"]}"'
    assert service.get(f"/v1/models/{model['id']}") == model


def test_download_takes_a_range(service, model_id):
    def part(wanted):
        return service.http.get(f"/v1/models/{model_id}/file", headers={"Range": wanted})

    assert expect(part("bytes=10-19"), 206).content == MODEL[10:20]
    assert "Range" in refusal(part("bytes=99999999-"), 416)["detail"]


def test_raw_body_works_with_curls_default_content_type(service):
    headers = {"Content-Type": "application/x-www-form-urlencoded"}

    model = expect(service.http.post("/v1/models", content=MODEL, headers=headers), 201).json()
    dataset = expect(service.http.post("/v1/datasets?name=d.npz", content=DATA, headers=headers), 201).json()

    assert model["trainable"]
    assert (dataset["name"], dataset["size_bytes"]) == ("d.npz", len(DATA))
    assert dataset["sha256"] == hashlib.sha256(DATA).hexdigest()


def test_external_data_is_matched_by_file_name_and_included_in_the_download(service, tmp_path):
    onnx.save(models.mlp(), tmp_path / "m.onnx", save_as_external_data=True, location="w.data", size_threshold=0)
    file, data = ("m.onnx", (tmp_path / "m.onnx").read_bytes()), ("w.data", (tmp_path / "w.data").read_bytes())

    model = expect(service.http.post("/v1/models", files={"file": file, "external_data": data}), 201).json()

    download = service.http.get(f"/v1/models/{model['id']}/file").content
    assert model["sha256"] == hashlib.sha256(download).hexdigest()
    for got, wanted in zip(
        onnx.load_from_string(download).graph.initializer, models.mlp().graph.initializer, strict=True
    ):
        np.testing.assert_array_equal(onnx.numpy_helper.to_array(got), onnx.numpy_helper.to_array(wanted))


def test_name_stays_text(service):
    name = '../模型";\r\nX-Other: 1 %s.onnx'
    model = expect(service.http.post("/v1/models", params={"name": name}, content=MODEL), 201).json()

    download = expect(service.http.get(f"/v1/models/{model['id']}/file"), 200)

    assert model["name"] == name
    assert "x-other" not in download.headers
    assert not set('/"\r\n') & set(download.headers["content-disposition"])


@pytest.mark.parametrize(
    ("sent", "named"),
    [
        ({"files": {"file": ("m.onnx", MODEL), "tokenizer": ("tokenizer.json", b"{}")}}, "'tokenizer'"),
        ({"files": {"file": ("m.onnx", MODEL), "labels": ("labels.txt", b"a")}}, "'labels'"),
        ({"files": {"external_data": ("w.data", b"")}}, "'file' is missing"),
        ({"files": [("file", ("m.onnx", MODEL))] * 2}, "more than once"),
        ({"files": [("file", ("m.onnx", MODEL)), *[("external_data", ("w.data", b""))] * 2]}, "'w.data'"),
        ({"files": {"file": (None, "model.onnx")}}, "file=@PATH"),
        ({"files": {"file": ("m" * 300, MODEL)}}, "file name"),
        (multipart(b'name="file"; filename="\xff.onnx"'), "file name"),
        (multipart(b'name="file"; filename="a\0.onnx"'), ""),
        (multipart(b'name="file"; filename="m.onnx"', ending=b""), "closing boundary"),
        ({"content": MODEL, "headers": {"Content-Type": "multipart/form-data"}}, "boundary"),
        ({"content": MODEL, "headers": {"Content-Type": "multipart/form-data; boundary=b"}}, "multipart"),
        ({"content": MODEL, "params": {"name": "a\0"}}, "name holds a NUL"),
        ({"content": MODEL, "headers": {"Idempotency-Key": "k" * 300}}, "Idempotency-Key"),
        ({"content": MODEL[:200]}, ""),
        ({"content": b""}, ""),
    ],
)
def test_bad_upload_is_refused_and_leaves_nothing(service, holdings, sent, named):
    before = holdings()

    assert named in refusal(service.http.post("/v1/models", **sent))["detail"]
    assert holdings() == before


def test_upload_above_the_limit_is_refused_whether_or_not_it_declares_its_size(tmp_path):
    with Service(tmp_path, workers=0, max_upload_size="1MB") as small:
        for content in (bytes(3_000_000), iter([bytes(100_000)] * 30)):
            assert "ONNXFIT_MAX_UPLOAD_SIZE" in refusal(small.http.post("/v1/models", content=content), 413)["detail"]
        small.kill()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_api_takes_an_upload_larger_than_its_own_memory(service, tmp_path):
    np.savez(tmp_path / "large.npz", X=np.zeros((60_000, 1000), np.float32))

    with (tmp_path / "large.npz").open("rb") as file:
        dataset = expect(service.http.post("/v1/datasets", files={"file": file}), 201).json()

    expect(service.http.delete(f"/v1/datasets/{dataset['id']}"), 204)
    (tmp_path / "large.npz").unlink()
    peak_kib = Path(f"/proc/{service.process.pid}/status").read_text().split("VmHWM:")[1].split()[0]
    assert int(peak_kib) * 1024 < 200e6 < dataset["size_bytes"]


def test_delete_frees_the_file(service, holdings):
    before = holdings()
    path = f"/v1/datasets/{service.upload_dataset(unique_data())['id']}"

    expect(service.http.delete(path), 204)

    assert holdings() == before
    refusal(service.http.get(path), 404)
    refusal(service.http.delete(path), 404)


def test_list_is_paged_newest_first(service):
    older, newer = (service.upload_dataset(unique_data()) for _ in range(2))

    first = service.get("/v1/datasets", limit=1)
    second = service.get("/v1/datasets", limit=1, cursor=first["next_cursor"])

    assert first["items"] + second["items"] == [newer, older]


@pytest.mark.parametrize(("route", "file"), [("models", ("m.onnx", MODEL)), ("datasets", ("d.npz", DATA))])
def test_idempotency_key_gives_the_first_answer_even_in_a_race(service, route, file):
    key = {"Idempotency-Key": uuid4().hex}

    def post(file):
        return service.http.post(f"/v1/{route}", files={"file": file}, headers=key)

    with ThreadPoolExecutor(3) as pool:
        answers = [expect(response, 201).json() for response in [*pool.map(post, [file] * 3), post(file)]]

    assert answers == [service.get(f"/v1/{route}", limit=1)["items"][0]] * 4
    assert refusal(post((file[0], file[1] + b"more")))["code"] == "idempotency_key_reused"
