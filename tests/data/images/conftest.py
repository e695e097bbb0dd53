import pytest

from tests.data.images.pictures import zipped


@pytest.fixture
def upload(read):
    """Stores archives, each given as its files by path. Keeps the latest `warnings` and `description`."""

    def upload(files=None, **archives):
        read({f"{name}.zip": zipped(each) for name, each in (archives or {"data": files}).items()})
        upload.warnings, upload.description = read.warnings, read.description
        return read.dataset

    return upload
