"""How quickly the service answers many clients, with keys, beside a running job.

Clients poll the job once a second, each on a connection of its own. The load is open-loop: a request's time counts
from when it was due, so a stall is charged to all that it delays. The peer is the same load on /healthz. Then the same
clients poll beside waits and event streams, half on the running job and half on queued ones: first as those all connect
at the same moment, and then while they stay open.
"""

import argparse
import asyncio
import os
import re
import tempfile
import time
from pathlib import Path

import numpy as np
from _machine import processor
from _service import serving

from onnxfit.system.open_files import raise_open_file_limit

TARGET_MS = 100
QUEUED_JOBS = 20


class Connection:
    """Bare HTTP/1.1. A full client would cost more than the service, on the same cores."""

    def __init__(self, port, key):
        self._port, self._key = port, key

    async def __aenter__(self):
        self.reader, self._writer = await asyncio.open_connection("127.0.0.1", self._port)
        return self

    async def __aexit__(self, *_):
        self._writer.close()

    async def begin(self, path):
        head = f"GET {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: {self._key['Authorization']}\r\n\r\n"
        self._writer.write(head.encode())
        answer = await self.reader.readuntil(b"\r\n\r\n")
        assert answer.startswith(b"HTTP/1.1 200"), answer
        return answer

    async def get(self, path):
        await self.reader.readexactly(int(re.search(rb"content-length: (\d+)", await self.begin(path))[1]))


async def poll(service, key, path, clients, seconds):
    """The milliseconds that each request took, and the share of a core that the service's own process used."""
    times, start = [], time.perf_counter() + 0.5

    async def client(phase):
        async with Connection(service.port, key) as connection:
            for second in range(seconds):
                due = start + second + phase
                await asyncio.sleep(due - time.perf_counter())
                await connection.get(path)
                times.append((time.perf_counter() - due) * 1000)

    used = sum(service.process.cpu_times()[:2])
    await asyncio.gather(*map(client, np.random.default_rng(0).random(clients)))
    return times, (sum(service.process.cpu_times()[:2]) - used) / (time.perf_counter() - start)


async def stay_open(service, key, id, follows):
    async with Connection(service.port, key) as connection:
        while not follows:
            await connection.get(f"/v1/jobs/{id}?wait=60")
        await connection.begin(f"/v1/jobs/{id}/events")
        while await connection.reader.read(2**20):
            pass


async def measure(service, key, running, queued, options):
    def polled(path):
        return poll(service, key, path, options.clients, options.seconds)

    found = {"/healthz": await polled("/healthz"), "the job": await polled(f"/v1/jobs/{running}")}
    ids = [running if number % 4 < 2 else queued[number // 4 % len(queued)] for number in range(options.open)]
    tasks = [asyncio.create_task(stay_open(service, key, id, number % 2)) for number, id in enumerate(ids)]
    found[f"the job, as {options.open} connect"] = await poll(
        service, key, f"/v1/jobs/{running}", options.clients, options.opening_seconds
    )
    found[f"the job, beside {options.open} open"] = await polled(f"/v1/jobs/{running}")
    assert not (closed := [task.exception() for task in tasks if task.done()]), closed
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=100)
    parser.add_argument("--open", type=int, default=500, help="waits and event streams, half each")
    parser.add_argument("--seconds", type=int, default=30, help="for each figure")
    parser.add_argument("--opening-seconds", type=int, default=10, help="while the streams replay the epochs so far")
    options = parser.parse_args()
    raise_open_file_limit()
    with tempfile.TemporaryDirectory() as name, serving(Path(name)) as service:
        key = service.new_key("team")
        spec = service.tiny_spec(key)
        running = service.submit(spec | {"epochs": 1_000_000, "batch_size": 1}, key)
        queued = [service.submit(spec, key) for _ in range(QUEUED_JOBS)]
        while not (job := service.job(running, key, wait=0.5))["progress"]["step"]:
            assert job["status"] in ("queued", "running"), job["error"]
        found = asyncio.run(measure(service, key, running, queued, options))
        job = service.job(running, key)
        assert job["status"] == "running"
    print(f"{processor()}, {os.cpu_count()} cores. {options.clients} clients, each once a second.")
    print(f"The job made {job['progress']['epoch']:,} epochs, each an event. Target: p99 under {TARGET_MS} ms.")
    peer = np.percentile(found["/healthz"][0], 99)
    for label, (times, load) in found.items():
        median, p99 = np.percentile(times, [50, 99])
        print(
            f"{label:26} median {median:6.1f} ms, p99 {p99:6.1f} ms ({p99 / peer:.1f}x), "
            f"worst {max(times):6.1f} ms; the service takes {load:.0%} of a core"
        )


if __name__ == "__main__":
    main()
