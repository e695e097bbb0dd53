"""How much sooner two workers finish a queue of small jobs than one. The target is 1.7x.

The API and each worker are processes of their own, and every job has one thread. The queue is filled while a long job
keeps each worker busy, and is timed from its first start to its last end. The two services take turns.
"""

import argparse
import os
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

from _machine import processor
from _service import moment, serving


def seconds_for_a_queue(service, spec, workers, jobs):
    blockers = [service.submit(spec | {"epochs": 1_000_000}) for _ in range(workers)]
    queue = [service.submit(spec) for _ in range(jobs)]
    for id in blockers:
        service.http.post(f"/jobs/{id}/cancel").raise_for_status()
    ended = [service.succeeded(id) for id in reversed(queue)]  # so that few requests compete with the jobs
    return max(moment(job, "finished") for job in ended) - min(moment(job, "started") for job in ended)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=20)
    parser.add_argument("--epochs", type=int, nargs="+", default=[100, 400], help="of the tiny job; each size is timed")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"{processor()}, {os.cpu_count()} cores. {options.jobs} jobs; the median of {options.rounds}. Target: 1.7x.")
    with ExitStack() as stack:
        services = {}
        for workers in (1, 2):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            service = stack.enter_context(serving(folder, separate_worker=True, workers=workers, threads=1))
            services[workers] = service, service.tiny_spec()
        for epochs in options.epochs:
            rounds = [
                [
                    seconds_for_a_queue(service, spec | {"epochs": epochs}, workers, options.jobs)
                    for workers, (service, spec) in services.items()
                ]
                for _ in range(options.rounds)
            ]
            one, two = map(statistics.median, zip(*rounds, strict=True))
            ratios = sorted(first / second for first, second in rounds)
            print(
                f"Jobs of {one / options.jobs:.2f} s: one worker {one:.1f} s, two {two:.1f} s, "
                f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            )


if __name__ == "__main__":
    main()
