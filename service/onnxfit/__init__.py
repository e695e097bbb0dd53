"""Retrain an ONNX model, and change nothing but its numbers.

    fitted = onnxfit.fit("model.onnx", "data.csv", epochs=20)    # with no server
    fitted = onnxfit.Client("http://trainer:8000").fit(...)      # on one

The names in `__all__` are the package's public interface. Each is imported when it is first used.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

# onnxruntime starts reporting to Microsoft as it is imported, and only this variable comes early enough to prevent
# that. It is set here because this file runs before any other of ours, in every process, however that was started.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from onnxfit.client.client import Client
    from onnxfit.client.events import Event
    from onnxfit.client.results import ContactSheet, Fitted, JobFailed, Plot
    from onnxfit.client.serverless import fit
    from onnxfit.errors import (
        Conflict,
        Forbidden,
        InvalidInput,
        NotFound,
        OnnxfitError,
        QueueFull,
        TooLarge,
        Unauthorized,
        Unavailable,
    )
    from onnxfit.schemas.descriptions import Notice, Preview, Scores
    from onnxfit.schemas.resources import Curve, Dataset, Evaluation, Job, JobPlan, Model, Result
    from onnxfit.spec import JobSpec

__version__ = "0.2.0"
__all__ = [
    "Client",
    "Conflict",
    "ContactSheet",
    "Curve",
    "Dataset",
    "Evaluation",
    "Event",
    "Fitted",
    "Forbidden",
    "InvalidInput",
    "Job",
    "JobFailed",
    "JobPlan",
    "JobSpec",
    "Model",
    "NotFound",
    "Notice",
    "OnnxfitError",
    "Plot",
    "Preview",
    "QueueFull",
    "Result",
    "Scores",
    "TooLarge",
    "Unauthorized",
    "Unavailable",
    "fit",
]

# The modules that have these names, with the quickest to import first.
_HOMES = ("errors", "client.serverless", "schemas.descriptions", "schemas.resources", "client.client")

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        for home in _HOMES if name in __all__ else ():
            if found := vars(import_module(f"onnxfit.{home}")).get(name):
                return found
        raise AttributeError(f"module 'onnxfit' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
