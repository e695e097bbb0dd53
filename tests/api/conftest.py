import pytest

from tests import models


@pytest.fixture(scope="session")
def model_id(service):
    return service.upload_model(models.mlp())["id"]


@pytest.fixture(scope="session")
def dataset_id(service):
    return service.upload_dataset(models.regression())["id"]


@pytest.fixture
def holdings(service):
    """Tells all that the service holds, in rows and on disk."""

    def look():
        ids = [item["id"] for kind in ("models", "datasets", "jobs") for item in service.get(f"/v1/{kind}")["items"]]
        return ids, {path for path in (service.data_dir / "storage").rglob("*") if path.is_file()}

    return look
