"""Imports what the tasks on datasets need in the forkserver. A service that only reads data needs no more."""

# Libraries import these on first use, which would be in every child.
import encodings.cp437
import encodings.latin_1  # noqa: F401

import numpy.ctypeslib
import numpy.ma  # noqa: F401

from onnxfit.data.arrow_pandas import put_pandas_off
from onnxfit.data.tables.text_file import is_text
from onnxfit.tasks import datasets  # noqa: F401

put_pandas_off()

# chardet reads its tables on first use, which would take each child longer than reading a small dataset does.
is_text("café\n".encode("cp1252"))
