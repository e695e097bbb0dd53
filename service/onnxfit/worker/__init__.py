"""Workers take jobs from the queue and supervise the processes that train them."""

from onnxfit.worker.loop import run_workers

__all__ = ["run_workers"]
