"""Imports what most tasks need in the forkserver, so that each starts at once.

A job with no server waits for all of this, so what only some jobs need is imported where it is used. This module must
compute nothing, as torch's threads do not survive a fork.
"""

import os

# OpenMP reads this as torch loads. By default its threads spin for milliseconds, which on a busy machine starves the
# very thread that they wait for.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")

from onnxfit.tasks import check_spec, evaluate, hardware, models, preload_datasets, rehearsal  # noqa: F401
from onnxfit.tasks.train import attempt  # noqa: F401
