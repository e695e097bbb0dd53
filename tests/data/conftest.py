import numpy as np
import pytest

from onnxfit.data.columns import open_dataset
from onnxfit.data.tables import fast_csv, json_records
from onnxfit.schemas.tasks import ReadDataset
from onnxfit.spec.tables import TableOptions


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Gives the columns of one file's content, or of several by name, and keeps the latest `warnings` and `dataset`.

    Small chunks make small files span several.
    """
    monkeypatch.setattr(fast_csv, "CHUNK_BYTES", 400)
    monkeypatch.setattr(json_records, "_CHUNK_CHARACTERS", 50)

    def read(content, most_bytes=2**30, **options):
        files = []
        for name, each in (content if isinstance(content, dict) else {"data": content}).items():
            (tmp_path / name).write_bytes(each.encode() if isinstance(each, str) else each)
            files.append((tmp_path / name, name))
        stored = ReadDataset(*files[0], tmp_path, TableOptions(**options), most_bytes, files[1:]).run()
        read.warnings = {each.code: each.detail for each in stored.description.warnings}
        read.dataset, read.description = open_dataset(stored.path), stored.description
        return {name: np.array(column[:]) for name, column in read.dataset.columns.items()}

    return read
