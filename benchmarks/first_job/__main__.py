"""Times whole jobs with an empty cache beside their peers. It fails if their losses disagree."""

import argparse
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks._machine import processor
from benchmarks.first_job.comparison import HEADER

# Each is a module with `comparisons(folder, rounds)`, which yields a `Comparison` for each line.
PARTS = ("small_models", "commands", "decoder", "encoder")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keeps the models and the data for the next run")
    options = parser.parse_args()

    print(f"{processor()}\n\n{HEADER}", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        for part in options.only:
            folder = (options.folder or Path(temporary)).absolute() / part
            folder.mkdir(parents=True, exist_ok=True)
            for comparison in import_module(f"benchmarks.first_job.{part}").comparisons(folder, options.rounds):
                print(comparison.line(), flush=True)


if __name__ == "__main__":
    main()
