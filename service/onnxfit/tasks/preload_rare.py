"""Imports what only some tasks need, in the forkserver of a lasting service. It follows `preload`."""

import onnx.reference  # noqa: F401
import soundfile  # noqa: F401
import soxr  # noqa: F401

import onnxfit.tasks.galleries.result
import onnxfit.torch_internals.preload  # noqa: F401
