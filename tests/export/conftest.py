import pytest
import torch

from onnxfit.schemas.tasks import ExportGraph


@pytest.fixture
def export(bench):
    """One graph's content, for a spec that `bench` has checked."""

    def make(spec, name):
        threads = torch.get_num_threads()
        try:
            return ExportGraph(name, spec, bench.files, 1, bench.cache_dir, 2**30, bench.scratch()).run().read_bytes()
        finally:
            torch.set_num_threads(threads)
            torch.use_deterministic_algorithms(False)

    return make
