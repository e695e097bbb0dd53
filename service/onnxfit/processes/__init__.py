"""Child processes. Users' files are parsed and trained only here, so that no input can take the service down."""

from onnxfit.processes.child import Child, Limits, Returned, run_task
from onnxfit.processes.forkserver import forkserver, require_processes

__all__ = ["Child", "Limits", "Returned", "forkserver", "require_processes", "run_task"]
