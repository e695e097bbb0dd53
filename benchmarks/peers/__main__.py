"""Times a training step in onnxfit and in its peers, and checks that their losses agree.

All start from the same weights, and see the same batches on equal threads. They take turns, each in its own process.
The status is 1 if a contestant fails, or if its losses differ from the eager loop's.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.peers import table
from benchmarks.peers.case import Case
from benchmarks.peers.contestants import BASELINE, CONTESTANTS
from benchmarks.peers.race import ROOT, environment, race
from benchmarks.peers.recipes import RECIPES


def _options():
    parser = argparse.ArgumentParser("python -m benchmarks.peers", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=RECIPES, default=list(RECIPES), help="workloads (default: all)")
    add("--peers", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS), help="the eager loop always runs")
    add("--rounds", type=int, default=3, help="default: %(default)s")
    add("--seconds", type=float, default=1, help="the least time that a round is timed for (default: %(default)s)")
    add("--threads", type=int, default=1, help="default: %(default)s")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="default: %(default)s")
    add("--folder", type=Path, help="keeps models, compiled code and logs between runs (default: a temporary one)")
    options = parser.parse_args()
    if min(options.rounds, options.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    return options


def _prepare(options, folder):
    folder.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "benchmarks.peers.prepare", folder, options.device, str(options.threads)]
    variables = environment(folder, options.device, options.threads)
    done = subprocess.run([*command, *options.only], cwd=ROOT, env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"The workloads could not be prepared:\n{done.stderr}")
    return json.loads((folder / "machine.json").read_text())


def _run(options, folder):
    """Whether all went well."""
    machine, failed = _prepare(options, folder), False
    names = [name for name in CONTESTANTS if name in (BASELINE, *options.peers)]
    print(table.heading(machine, options.threads, options.rounds), flush=True)
    for name in options.only:
        case = Case(name, RECIPES[name], folder, options.device, options.threads, options.seconds)
        if (precision := case.recipe.precision) not in machine["peaks"]:
            print(f"### {name}: {case.recipe.title}\n\nSkipped: this device has no {precision} arithmetic.\n")
            continue
        entries = race(case, names, options.rounds)
        print(table.workload(case, entries, machine["peaks"][precision][0]), flush=True)
        failed |= any(entry.failure for entry in entries.values())
    return not failed


def main():
    options = _options()
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(0 if _run(options, (options.folder or Path(temporary)).resolve()) else 1)


if __name__ == "__main__":
    main()
