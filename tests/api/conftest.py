import os

import pytest

from tests import models
from tests.service import eventually


@pytest.fixture(scope="session")
def model_id(service):
    return service.upload_model(models.mlp())["id"]


@pytest.fixture(scope="session")
def dataset_id(service):
    return service.upload_dataset(models.regression())["id"]


@pytest.fixture
def holdings(service):
    """Tells all that the service holds, in rows and on disk. Its scratch folders must come to be empty."""

    def look():
        ids = [item["id"] for kind in ("models", "datasets", "jobs") for item in service.get(f"/v1/{kind}")["items"]]
        scratch = service.data_dir / "storage" / "scratch"
        eventually(lambda: all({"lock", "bell"} >= {*names} for _, _, names in os.walk(scratch)), seconds=20)
        return ids, service.stored_files()

    return look
