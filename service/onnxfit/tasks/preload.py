"""Imports what tasks need in the forkserver, so that each starts at once.

It must compute nothing, as torch's threads do not survive a fork.
"""

import gc
import os

# OpenMP reads this as torch loads. By default its threads spin for milliseconds, which on a busy machine starves the
# very thread that they wait for.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")

# Libraries import these on first use, which would be in every child.
import encodings.cp437  # noqa: F401

import numpy.ctypeslib
import numpy.ma  # noqa: F401

import onnxfit.torch_internals.preload  # noqa: F401
from onnxfit.data.tables.text_file import is_text
from onnxfit.tasks import check_spec, datasets, evaluate, hardware, models  # noqa: F401
from onnxfit.tasks.train import attempt  # noqa: F401

# chardet reads its tables on first use, which would take each child longer than reading a small dataset does.
is_text("café\n".encode("cp1252"))

# A collection in a child would take a tenth of a second to visit all that is loaded here, and copy every page of it.
gc.freeze()
