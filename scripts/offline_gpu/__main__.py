"""Checks onnxfit on a GPU machine that has torch, and no network.

`collect` needs a network, and fills .gpu-wheels. On the GPU machine, `job` retrains a model through a real service,
`tests` runs the GPU's tests, and `bench` times steps against plain torch. `all` runs these three in turn. Further
options go to pytest or to the benchmark, as in `tests -k padded` or `bench --only sparse`.
"""

import argparse
import signal
import sys
import time

import wheels
from stages import SECONDS, STAGES, arguments_of, run_stage


def main() -> None:
    parser = argparse.ArgumentParser("python3 scripts/offline_gpu", description=__doc__, allow_abbrev=False)
    parser.add_argument("stage", choices=("collect", "all", *STAGES))
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses without a GPU")
    parser.add_argument("--python-version", default="3.12", help="the GPU machine's (default: %(default)s)")
    options, further = parser.parse_known_args()
    if further and options.stage not in ("tests", "bench"):
        parser.error(f"only `tests` and `bench` take further options, such as {further[0]}")
    if options.stage == "collect":
        wheels.collect(options.python_version)
        return

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running stage is ended too
    started = time.monotonic()  # the installation counts towards the first stage
    python = wheels.install()
    failed = []
    # A failure does not end the run, since time on such a machine is short, and each stage shows other faults.
    for stage in STAGES if options.stage == "all" else [options.stage]:
        command = [python, *arguments_of(stage, options.device), *further]
        if not run_stage(stage, command, SECONDS - (time.monotonic() - started)):
            failed.append(stage)
        started = time.monotonic()
    if failed:
        sys.exit(f"These did not pass: {', '.join(failed)}")


if __name__ == "__main__":
    main()
