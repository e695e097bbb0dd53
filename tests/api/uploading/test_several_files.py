"""One request with several data files makes one dataset."""

import hashlib

from onnxfit.api.uploading.intake import MOST_DATA_FILES
from tests import models
from tests.service import as_bytes, expect, refusal

MONTHS = [("jan.csv", b"x,y\n1,2\n2,4\n"), ("feb.csv", b"y;x\n6,5;3\n"), ("mar.json", b'[{"x": 4, "y": 8}]')]


def upload(service, files, **more):
    return service.http.post("/v1/datasets", files=[("file", each) for each in files], **more)


def test_the_rows_keep_the_order_of_the_parts(service):
    dataset = expect(upload(service, MONTHS), 201).json()

    assert (dataset["name"], dataset["size_bytes"]) == ("jan.csv and 2 more", sum(len(each) for _, each in MONTHS))
    digests = "".join(hashlib.sha256(each).hexdigest() for _, each in MONTHS)
    assert dataset["sha256"] == hashlib.sha256(digests.encode()).hexdigest()
    assert [(each["name"], each["rows"]) for each in dataset["files"]] == [
        ("jan.csv", 2),
        ("feb.csv", 1),
        ("mar.json", 1),
    ]
    assert [row["y"] for row in service.get(f"/v1/datasets/{dataset['id']}/preview")["rows"]] == [2, 4, 6.5, 8]


def test_a_job_brings_several_files(service):
    parts = [("model", ("m.onnx", as_bytes(models.mlp((1, 1))))), *(("dataset", each) for each in MONTHS)]
    spec = '{"epochs": 1, "compile": "off", "optimizer": {"learning_rate": 0.01}}'

    job = expect(service.http.post("/v1/jobs", files=parts, data={"spec": spec}), 202).json()

    assert service.wait(job["id"])["status"] == "succeeded"
    assert service.get(f"/v1/datasets/{job['spec']['dataset_id']}")["rows"] == 4


def test_an_idempotency_key_stands_for_the_order_too(service):
    headers = {"Idempotency-Key": "three months"}

    assert (
        expect(upload(service, MONTHS, headers=headers), 201).json() == upload(service, MONTHS, headers=headers).json()
    )
    assert "Idempotency-Key" in upload(service, MONTHS[::-1], headers=headers).json()["detail"]


def test_a_file_twice_and_too_many_files_are_refused(service):
    twice = refusal(upload(service, [*MONTHS, MONTHS[0]]))
    too_many = expect(upload(service, MONTHS[:1] * (MOST_DATA_FILES + 1)), 413).json()

    assert twice["code"] == "duplicate_file"
    assert "'jan.csv' (file 4) has the same rows as 'jan.csv' (file 1)" in twice["detail"]
    assert f"the limit is {MOST_DATA_FILES}" in too_many["detail"]
