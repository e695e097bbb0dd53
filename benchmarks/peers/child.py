"""A contestant's process. For each line that it reads, it runs a round and writes a line of JSON.

Usage: python -m benchmarks.peers.child CONTESTANT WORKLOAD FOLDER DEVICE THREADS SECONDS
"""

import json
import os
import resource
import sys
from contextlib import closing
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from benchmarks.peers.case import Case
from benchmarks.peers.contestants import CONTESTANTS
from benchmarks.peers.recipes import RECIPES
from benchmarks.peers.rounds import Unable


def _own_peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main(name, workload, folder, device, threads, seconds):
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what libraries print goes to the log
    contestant = CONTESTANTS[name]
    case = Case(workload, RECIPES[workload], Path(folder), device, int(threads), float(seconds))
    try:
        module = import_module(f"benchmarks.peers.contestants.{contestant.module}")
        with closing(module.rounds(case, *contestant.arguments)) as rounds:
            for _ in sys.stdin:
                result = next(rounds)
                result.peak_bytes = result.peak_bytes or _own_peak_bytes()
                print(json.dumps(asdict(result)), file=answers)
    except Unable as reason:
        print(json.dumps({"unable": str(reason)}), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
