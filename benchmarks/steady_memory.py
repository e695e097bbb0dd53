"""Whether the service grows over 1,000 real tiny jobs. The target is flat; the peer is its own state after warming up.

Each job is submitted, followed as events, waited for, and has its curves and model downloaded. Memory is the private
memory (USS) of the service's own process, and of its helpers: the forkserver and the spare children.
"""

import argparse
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from _machine import processor
from _service import serving

SAMPLES = 10


def one_job(service, spec, key):
    id = service.submit(spec, key)
    assert "event: end" in service.http.get(f"/jobs/{id}/events", headers=key).text
    service.succeeded(id, key)
    for part in ("curves", "model"):
        service.http.get(f"/jobs/{id}/{part}", headers=key).raise_for_status()


def holdings(service):
    time.sleep(2)  # for the last job's process to go, and the next spares to come
    main, helpers = service.process, []
    for process in main.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            helpers.append((process.memory_full_info().uss, process.num_fds(), process.num_threads()))
    memory, files, threads = map(sum, zip(*helpers, strict=True))
    return {
        "MiB": main.memory_full_info().uss / 2**20,
        "files": main.num_fds(),
        "threads": main.num_threads(),
        "helpers": len(helpers),
        "their MiB": memory / 2**20,
        "their files": files,
        "their threads": threads,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--warm-up", type=int, default=50, help="jobs before the first sample")
    options = parser.parse_args()
    print(f"{processor()}, {os.cpu_count()} cores.")
    with tempfile.TemporaryDirectory() as name, serving(Path(name)) as service:
        key = service.new_key("team")
        spec, samples = service.tiny_spec(key), []
        for done in range(1 - options.warm_up, options.jobs + 1):
            one_job(service, spec | {"seed": done + options.warm_up}, key)
            if done == options.jobs or (done >= 0 and done % max(options.jobs // SAMPLES, 5) == 0):
                samples.append(holdings(service))
                if len(samples) == 1:
                    print(f"{'jobs':>6}", *(f"{column:>13}" for column in samples[0]))
                print(f"{done:6}", *(f"{value:13.5g}" for value in samples[-1].values()), flush=True)
    first, last = samples[0], samples[-1]
    print(f"{'ratio':>6}", *(f"{last[column] / first[column]:12.2f}x" for column in first), "(target 1x)")


if __name__ == "__main__":
    main()
