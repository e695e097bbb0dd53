"""What each kind of service has its forkserver import, and how many children it keeps ready.

A task imports for itself whatever the forkserver has not, so these choices only decide who waits for what.
"""

from contextlib import AbstractContextManager

from onnxfit.processes.forkserver import Forkserver, forkserver

_FOR_DATASETS = "onnxfit.tasks.preload_datasets"
_FOR_MOST_TASKS = "onnxfit.tasks.preload"
_FOR_THE_REST = "onnxfit.tasks.preload_rare"
_SPARES_WITH_API = 4  # to read a model and a dataset, check a spec, and train


def lasting_forkserver(*, with_api: bool) -> AbstractContextManager[Forkserver]:
    """The forkserver of `serve` and `worker`. They start once for many jobs, so it imports all that any may need."""
    return forkserver(_FOR_MOST_TASKS, _FOR_THE_REST, spares=_SPARES_WITH_API if with_api else 1)


def private_forkserver(purpose: str) -> AbstractContextManager[Forkserver]:
    """The forkserver of a private service, whose caller waits for each import."""
    if purpose == "datasets":
        return forkserver(_FOR_DATASETS)
    return forkserver(_FOR_MOST_TASKS, spares=_SPARES_WITH_API if purpose == "jobs" else 0)
