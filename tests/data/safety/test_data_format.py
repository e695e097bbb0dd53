"""A dataset that a newer onnxfit stored."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

from onnxfit.data.columns import FORMAT_VERSION
from onnxfit.errors import InvalidDataset
from onnxfit.schemas.tasks import PreviewDataset
from onnxfit.store.blobs.storage import Content
from tests import models
from tests.jobs import Job
from tests.service import refusal

MESSAGE = f"A newer onnxfit stored this dataset, in format {FORMAT_VERSION + 1}.*Upgrade"


def make_newer(path):
    """A newer format may change all but the place of its version."""
    content = path.read_bytes().replace(b'"columns"', b'"renamed"', 1)
    path.chmod(0o600)
    path.write_bytes(content.replace(b'"version": 1', b'"version": %d' % (FORMAT_VERSION + 1), 1))


@pytest.mark.parametrize("role", ["training", "validation"])
def test_a_job_that_was_queued_with_it_fails_with_the_cause(bench, role):
    validation_id = bench.dataset_id(models.regression(seed=1))
    spec = bench.check(models.mlp(), models.regression(), validation={"dataset_id": validation_id}).spec
    make_newer(path := bench.files[spec.dataset_id if role == "training" else validation_id])

    with pytest.raises(InvalidDataset, match=MESSAGE):
        bench.attempt(Job(spec, {}))
    with pytest.raises(InvalidDataset, match=MESSAGE):
        PreviewDataset(path, 1).run()


def test_preview_and_submission_refuse_it_and_it_can_be_deleted(service):
    data = models.regression() | {"only_in_this_test": np.zeros(100)}
    model_id, dataset_id = service.upload_model(models.mlp())["id"], service.upload_dataset(data)["id"]
    small = (path for path in service.stored_files() if path.stat().st_size < 2**16)
    (path,) = [path for path in small if b"only_in_this_test" in path.read_bytes()]
    make_newer(path)
    with closing(sqlite3.connect(service.data_dir / "onnxfit.db", timeout=60)) as database, database:
        sound = (*vars(Content.of(path)).values(), path.name)  # or it would count as damaged
        database.execute("UPDATE file_references SET sha256 = ?, size_bytes = ? WHERE location = ?", sound)

    for response in (service.http.get(f"/v1/datasets/{dataset_id}/preview"), service.post_job(model_id, dataset_id)):
        assert refusal(response)["code"] == "newer_format"
    assert service.http.delete(f"/v1/datasets/{dataset_id}").status_code == 204
