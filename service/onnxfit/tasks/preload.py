"""Imports what most tasks need in the forkserver, so that each starts at once.

A job with no server waits for all of this, so what only some jobs need is imported where it is used. This module must
compute nothing, as torch's threads do not survive a fork.
"""

import os

# OpenMP reads this as torch loads. By default its threads spin for milliseconds, which on a busy machine starves the
# very thread that they wait for.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")

# Libraries import these on first use, which would be in every child.
import encodings.cp437  # noqa: F401

import numpy.ctypeslib
import numpy.ma  # noqa: F401

from onnxfit.data.tables.text_file import is_text
from onnxfit.tasks import check_spec, datasets, evaluate, hardware, models, rehearsal  # noqa: F401
from onnxfit.tasks.train import attempt  # noqa: F401

# chardet reads its tables on first use, which would take each child longer than reading a small dataset does.
is_text("café\n".encode("cp1252"))
