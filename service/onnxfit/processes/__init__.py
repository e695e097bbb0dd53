"""Child processes. Users' files are parsed and trained only here, so that no input can take the service down.

`child` runs a task in one. It is not imported here, so that a service can start its forkserver before all else.
"""

from onnxfit.processes.forkserver import forkserver, require_processes

__all__ = ["forkserver", "require_processes"]
