"""Imports what only some tasks need, in the forkserver of a lasting service. It follows `preload`."""

import onnx.reference  # noqa: F401

import onnxfit.torch_internals.preload  # noqa: F401
from onnxfit.data.tables.text_file import is_text

is_text("café\n".encode("cp1252"))  # chardet reads its tables on first use
