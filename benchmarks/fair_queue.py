"""How long a second project's job waits for a worker behind a first project's long queue.

The target is at most the time of one job, the one that is running. The peer is the first project's last job, which
waits as every job would in a plain queue. The queue is filled while a long job keeps each worker busy.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

from _machine import processor
from _service import moment, serving


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queue", type=int, default=200, help="the first project's jobs")
    parser.add_argument("--rounds", type=int, default=10, help="the second project's jobs, one after another")
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, serving(Path(name), workers=options.workers) as service:
        first, second = service.new_key("first"), service.new_key("second")
        spec, other_spec = (service.tiny_spec(key) | {"epochs": 100} for key in (first, second))
        blockers = [service.submit(spec | {"epochs": 1_000_000}, first) for _ in range(options.workers)]
        queue = [service.submit(spec, first) for _ in range(options.queue)]
        for id in blockers:
            service.http.post(f"/jobs/{id}/cancel", headers=first).raise_for_status()
        service.succeeded(queue[0], first)
        late = [service.succeeded(service.submit(other_spec, second), second) for _ in range(options.rounds)]
        early = [service.succeeded(id, first) for id in queue]
    starts = [moment(job, "started") for job in early]
    assert max(starts) > moment(late[-1], "created"), "The first project's queue ran out. Make it longer."
    waits = [moment(job, "started") - moment(job, "created") for job in late]
    passed = [sum(moment(job, "created") < start < moment(job, "started") for start in starts) for job in late]
    one_job = statistics.median(moment(job, "finished") - moment(job, "started") for job in early)
    plain, wait = max(starts) - min(starts), statistics.median(waits)
    print(f"{processor()}, {os.cpu_count()} cores. Workers: {options.workers}. A job runs for {one_job:.2f} s.")
    print(f"The first project's last job waits {plain:.2f} s behind {options.queue - 1} others.")
    print(f"The second project's waits {wait:.2f} s (median; worst {max(waits):.2f} s), {wait / plain:.3f}x that.")
    print(f"That is {wait / one_job:.2f}x a job (target: at most 1x). At most {max(passed)} started before it.")


if __name__ == "__main__":
    main()
