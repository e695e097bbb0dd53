import pytest

from tests.end_to_end.faults.rig import Rig, Sample


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    return Sample(tmp_path_factory.mktemp("sample"))


@pytest.fixture
def rig(sample, database_url, tmp_path, forking):
    with Rig(sample, tmp_path, database_url) as made:
        yield made
