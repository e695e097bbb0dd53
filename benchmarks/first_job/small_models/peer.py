"""Runs one peer's whole job in this process, and prints its seconds: without its imports, and with them.

Usage: python -m benchmarks.first_job.small_models.peer MODULE WORKLOAD FOLDER RESULT
"""

import sys
import time
from importlib import import_module
from pathlib import Path


def main(module, name, folder, result):
    launched = time.perf_counter()
    peer = import_module(f"{__package__}.{module}")
    workload = import_module(f"{__package__}.workloads").WORKLOADS[name]
    started = time.perf_counter()
    peer.train(workload, workload.case(Path(folder)), Path(result))
    ended = time.perf_counter()
    print(ended - started, ended - launched)


if __name__ == "__main__":
    main(*sys.argv[1:])
