"""The service that an example talks to."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import onnxfit

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # for the examples that download a model; they import this module first


@contextmanager
def service() -> Iterator[onnxfit.Client]:
    """The one at ONNXFIT_URL, or else a private one. Its errors end the example with their message."""
    try:
        with onnxfit.Client() if os.environ.get("ONNXFIT_URL") else onnxfit.Client.local() as client:
            yield client
    except onnxfit.OnnxfitError as error:
        sys.exit(error.detail)
