"""Real child processes, for tests that run tasks in them."""

from contextlib import contextmanager
from multiprocessing.forkserver import _forkserver

import pytest

from onnxfit.children import forkserver


@contextmanager
def children_with(preload):
    """A process has one forkserver. An earlier test's would lack `preload`, and each child would import torch anew."""
    _forkserver._stop()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PYTHONSAFEPATH", "OPENBLAS_NUM_THREADS"):
            patch.setenv(name, "")  # so that it is restored for other tests
        with forkserver(preload, spares=1):
            yield
    _forkserver._stop()
