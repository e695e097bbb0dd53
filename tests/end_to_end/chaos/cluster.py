"""An API with one embedded worker, further workers beside it, and the ways to kill them."""

import os
from contextlib import suppress

import httpx
import psutil
import sqlalchemy as sa

from onnxfit.store.db.tables import jobs
from tests.service import Program, Service, eventually, is_gone


class Cluster:
    def __init__(self, folder, database_url, workers, **settings):
        settings |= {"database_url": database_url}
        self.api = Service(folder, workers=1, **settings)
        self.workers = [Program(folder, "worker", **settings) for _ in range(workers - 1)]
        for at, worker in enumerate(self.workers):
            worker.log = folder / f"worker-{at}.log"
        self.programs = [self.api, *self.workers]
        self._database = sa.create_engine(database_url)
        self._started = []  # each leads a session, which all that it starts belongs to
        self._seen = set()

    def __enter__(self):
        self.http = httpx.Client(base_url=self.api.url, timeout=300, trust_env=False)
        for program in self.programs:
            self._start(program)
        return self

    def __exit__(self, *_):
        _kill(self.survivors())
        for process in self._started:
            process.wait()
        self.http.close()
        self._database.dispose()

    def ask(self, method, path, **request):
        """The answer, and whether a try was cut off. Like a user's program, it tries again while the API is away."""
        failures = []

        def answer():
            try:
                return self.http.request(method, path, **request)
            except httpx.TransportError as error:
                failures.append(error)
                return None

        response = eventually(answer)
        assert response.is_success, f"{method} {path}: {response.status_code} {response.text}"
        return response, any(not isinstance(each, httpx.ConnectError) for each in failures)

    def jobs(self):
        """From the database, which also answers while the API is dead, and tells of checkpoints."""
        for program in self.programs:
            assert program.process.poll() is None, f"it ended by itself:\n{program.log.read_text()[-3000:]}"
        with self._database.connect() as tx:
            return tx.execute(sa.select(jobs.c.id, jobs.c.status, jobs.c.attempt, jobs.c.checkpoint_progress)).all()

    def job_processes(self, programs):
        found = []
        for program in programs:
            with suppress(psutil.NoSuchProcess):
                found += program.tasks()
        return found

    def is_up(self):
        """Whether every program has got as far as forking a process for a task."""
        with suppress(psutil.NoSuchProcess):
            return all(any(helper.children() for helper in each.process.children()) for each in self.programs)
        return False

    def kill_and_restart(self, programs, with_descendants):
        """Descendants that are spared have to end by themselves."""
        descendants = self._descendants(programs)
        _kill([*(program.process for program in programs), *(descendants if with_descendants else ())])
        for program in programs:
            program.process.wait()
            self._start(program)

    def stop(self):
        """With SIGTERM. Returns the exit codes."""
        self._descendants(self.programs)
        for program in self.programs:
            program.process.terminate()
        return [program.process.wait(180) for program in self.programs]

    def survivors(self):
        sessions = {process.pid for process in self._started}
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if (session := os.getsid(pid)) in sessions and not self._is_reused(session):
                    self._seen.add(psutil.Process(pid))
        return [process for process in self._seen if not is_gone(process)]

    def _is_reused(self, pid):
        return psutil.pid_exists(pid) and psutil.Process(pid) not in self._started

    def _start(self, program):
        Program.__enter__(program)  # a service's own would wait until it answers
        self._started.append(program.process)

    def _descendants(self, programs):
        found = [each for program in programs for each in program.process.children(recursive=True)]
        self._seen.update(found)
        return found


def _kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
