"""The Python client. Its public names are exported by `onnxfit` itself."""

from onnxfit.client.client import Client
from onnxfit.client.events import Event
from onnxfit.client.results import Fitted, JobFailed, Plot
from onnxfit.client.serverless import fit

__all__ = ["Client", "Event", "Fitted", "JobFailed", "Plot", "fit"]
