"""Submits jobs, and kills processes while they work on them."""

import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import psutil

from tests.end_to_end.chaos.workload import UPLOADS, Recipe
from tests.service import ENDED, as_bytes, eventually

_WITH_FILES = 4  # one submission in so many brings its own model and data
_LONGEST_DELAY = 0.6  # seconds from a submission to a kill


@dataclass
class Submission:
    recipe: Recipe
    request: dict
    job: dict  # the first answer
    was_cut_off: bool


class Storm:
    """Kills and submissions keep pace with each other, so there is work to disturb on a machine of any speed."""

    def __init__(self, cluster, chance, recipes):
        self.cluster, self.chance, self.recipes = cluster, chance, recipes
        self.kills = Counter()
        self.first_checkpoints = {}  # by job, the first attempt that was seen with one
        self._files = {name: tuple(map(as_bytes, files)) for name, files in UPLOADS.items()}
        self.ids = {name: self._upload(*files) for name, files in self._files.items()}
        self._clients = ThreadPoolExecutor(2)
        self._submissions = []

    def run(self, jobs, kills):
        """`kills` says how many of each kind. Returns the submissions, once all their jobs have ended."""
        kinds, ahead = list(Counter(kills).elements()), len(self.cluster.programs)
        self.chance.shuffle(kinds)
        rounds = [(kind, self.chance.random(), self.chance.random()) for kind in kinds]
        try:
            self._submit_until(ahead)
            for done, (kind, delay, choice) in enumerate(rounds, 1):
                self._wait(lambda rows: self._unfinished(rows) <= 2 * ahead)
                self._victims(kind)
                self._submit_until(ahead + (jobs - ahead) * done // len(rounds))  # a dying API may be at work on these
                time.sleep(delay * _LONGEST_DELAY)
                while not self._try_to_kill(kind, choice):
                    pass
                self.kills[kind] += 1
            self._wait(lambda rows: not self._unfinished(rows))
            return [each.result() for each in self._submissions]
        finally:
            self._clients.shutdown(wait=False, cancel_futures=True)

    def _try_to_kill(self, kind, choice):
        victims = self._victims(kind)
        victim = victims[int(choice * len(victims))]
        if kind == "job":
            with suppress(psutil.NoSuchProcess):
                victim.kill()
                return True
            return False
        everything = kind == "everything"
        self.cluster.kill_and_restart(self.cluster.programs if everything else [victim], with_descendants=everything)
        return True

    def _victims(self, kind):
        """Waits for some that are at work."""
        cluster = self.cluster

        def at_work(rows):
            if not self._unfinished(rows) and cluster.is_up():  # the jobs were quicker than the kills
                self._submit_until(len(self._submissions) + 1)
            if kind == "job":
                return cluster.job_processes(cluster.programs)
            if kind == "everything":  # half way through a job, so that some are sure to resume
                return any(map(_is_half_way, rows)) and cluster.job_processes(cluster.programs)
            programs = cluster.workers if kind == "worker" else [cluster.api]
            return [program for program in programs if cluster.job_processes([program])]

        return self._wait(at_work)

    def _wait(self, condition):
        def look():
            for submission in self._submissions:
                if submission.done():
                    submission.result()  # raises if the API refused it
            rows = self.cluster.jobs()
            for row in rows:
                if row.checkpoint_progress:
                    self.first_checkpoints.setdefault(row.id, row.attempt)
            return condition(rows) or time.sleep(0.05)  # looking takes time from the workers

        return eventually(look, seconds=600)

    def _unfinished(self, rows):
        return max(len(self._submissions), len(rows)) - sum(row.status in ENDED for row in rows)

    def _submit_until(self, count):
        while (number := len(self._submissions)) < count:
            self._submissions.append(self._clients.submit(self._submit, number))

    def _submit(self, number):
        recipe = self.recipes[number % len(self.recipes)]
        spec, request = recipe.spec | {"name": f"job {number}"}, {"headers": {"Idempotency-Key": f"job-{number}"}}
        if number % _WITH_FILES == 1:
            model, data = self._files[recipe.upload]
            request["files"] = {"model": ("own.onnx", model), "dataset": ("own.npz", data)}
            request["data"] = {"spec": json.dumps(spec)}
        else:
            request["json"] = spec | self.ids[recipe.upload]
        response, was_cut_off = self.cluster.ask("POST", "/v1/jobs", **request)
        return Submission(recipe, request, response.json(), was_cut_off)

    def _upload(self, model, data):
        def id_of(path, name, content):
            return self.cluster.ask("POST", path, files={"file": (name, content)})[0].json()["id"]

        return {"model_id": id_of("/v1/models", "m.onnx", model), "dataset_id": id_of("/v1/datasets", "d.npz", data)}


def _is_half_way(row):
    saved = row.checkpoint_progress
    return row.status == "running" and saved and 0 < saved["step"] < 0.7 * saved["steps"]
