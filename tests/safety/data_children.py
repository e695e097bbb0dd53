"""Child processes that have the readers of datasets imported."""

from contextlib import contextmanager

import pytest

from onnxfit.children import forkserver


@contextmanager
def readers_forkserver():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PYTHONSAFEPATH", "OPENBLAS_NUM_THREADS"):
            patch.setenv(name, "")  # so that it is restored for other tests
        with forkserver("pytest", "onnxfit.tasks.read_dataset", "onnxfit.tasks.preview_dataset"):
            yield
