"""An upload whose client hangs up while it is being read."""

import http.client
from contextlib import ExitStack, closing, contextmanager, suppress
from uuid import uuid4

import psutil
import pytest

from tests import models
from tests.service import as_bytes, eventually

TABLE = b"x,y\n" + b"1,2\n" * 100_000  # more than the server takes in at once


@contextmanager
def suspended(process):
    with suppress(psutil.NoSuchProcess):
        process.suspend()
    try:
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()


def upload_and_hang_up(service, path, content, headers):
    """Returns once the service has dealt with it."""
    id, scratch = uuid4().hex, service.data_dir / "storage" / "scratch"
    service.upload_dataset(models.regression())  # so that the process which starts readers is there
    with ExitStack() as stack:
        for helper in service.process.children():
            stack.enter_context(suspended(helper))
            for spare in helper.children():
                stack.enter_context(suspended(spare))
        connection = stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", service.port)))
        connection.request("POST", path, content, headers | {"X-Request-ID": id})
        eventually(lambda: any(file.stat().st_size == len(content) for file in scratch.rglob("*")))
    eventually(lambda: id in service.log.read_text())


@pytest.mark.parametrize("has_key", [False, True])
def test_dataset_is_kept_only_for_a_client_that_can_ask_again(service, has_key):
    name = f"{uuid4().hex}.csv"

    upload_and_hang_up(service, f"/v1/datasets?name={name}", TABLE, {"Idempotency-Key": name} if has_key else {})

    assert (name in [each["name"] for each in service.get("/v1/datasets")["items"]]) == has_key


def test_neither_is_a_model_kept(service):
    name = f"{uuid4().hex}.onnx"

    upload_and_hang_up(service, f"/v1/models?name={name}", as_bytes(models.mlp()), {})

    assert name not in [each["name"] for each in service.get("/v1/models")["items"]]
