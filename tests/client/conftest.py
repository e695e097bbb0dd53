import pytest

import onnxfit


@pytest.fixture
def client(service):
    with onnxfit.Client(service.url, key="", progress=False) as client:
        yield client
