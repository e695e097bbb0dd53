"""A chaos run from start to end, with its checks."""

import os
import time
from dataclasses import dataclass
from random import Random

from tests.end_to_end.chaos import workload
from tests.end_to_end.chaos.cluster import Cluster
from tests.end_to_end.chaos.storm import Storm
from tests.service import eventually


@dataclass(frozen=True)
class Size:
    jobs: int
    workers: int
    kills: dict  # how many of each kind: job, worker, api and everything
    recipes: int  # that the jobs take in turn; equal jobs make equal files, which the storage has to share safely
    epochs: int


def run(size, bench, database_url):
    """Returns a summary. The seed fixes the jobs, and the kills' order and delays, but not what a kill finds."""
    seed, started = int(os.environ.get("CHAOS_SEED") or 0), time.monotonic()
    chance = Random(seed)
    recipes = workload.recipes(chance, size.recipes, size.epochs)
    settings = {"lease_seconds": 3, "checkpoint_seconds": 0.1, "threads": 1, "cache_dir": bench.cache_dir}
    retries = sum(size.kills.values()) + 10  # on a loaded machine, so short a lease may also run out by itself
    with Cluster(bench.scratch(), database_url, size.workers, retries=retries, **settings) as cluster:
        print(f"\nSeed {seed}. The logs are in {cluster.api.log.parent}.")
        for recipe in recipes:
            recipe.ending = workload.undisturbed_ending(bench, recipe)
        storm = Storm(cluster, chance, recipes)
        submissions = storm.run(size.jobs, size.kills)

        jobs = _check_each_ended_once(cluster, storm, submissions)
        for submission in submissions:
            _check_ending(cluster, jobs[submission.job["id"]], submission.recipe)
        cut_short = sum(job["attempt"] - 1 for job in jobs.values())
        resumed = sum(job["attempt"] > storm.first_checkpoints.get(id, job["attempt"]) for id, job in jobs.items())
        assert len(jobs) >= size.jobs
        assert storm.kills == size.kills
        assert cut_short >= storm.kills.total() / 2, "too few kills found a job at work"
        assert resumed, "no job went on from a checkpoint"
        _check_nothing_is_left(cluster)

    compiled = sum(job["progress"]["compiled"] for job in jobs.values())
    kills = ", ".join(f"{kind} {count}" for kind, count in size.kills.items())
    return "\n".join(
        [
            f"Chaos on {database_url.partition(':')[0]} with seed {seed}, in {time.monotonic() - started:.0f} s",
            f"  jobs         {len(jobs)} on {size.workers} workers, {compiled} of them compiled",
            f"  kills        {storm.kills.total()} ({kills})",
            f"  interrupted  {cut_short} attempts, of {sum(job['attempt'] > 1 for job in jobs.values())} jobs",
            f"  resumed      at least {resumed} jobs from a checkpoint",
            f"  sent again   {sum(each.was_cut_off for each in submissions)} submissions that a kill cut off",
            "  Each job ended once, with the bytes and curves of an undisturbed run. No process or file was left.",
        ]
    )


def _check_each_ended_once(cluster, storm, submissions):
    """Returns the jobs by id."""
    jobs = _listed(cluster, "jobs")
    assert sorted(jobs) == sorted(each.job["id"] for each in submissions)
    assert {id: job["error"] for id, job in jobs.items() if job["status"] != "succeeded"} == {}
    for submission in submissions:
        assert cluster.ask("POST", "/v1/jobs", **submission.request)[0].json() == submission.job

    inputs = [*storm.ids.values(), *(job["spec"] for job in jobs.values())]
    parents = {each["model_id"]: None for each in inputs}
    results = {job["result"]["model_id"]: job["spec"]["model_id"] for job in jobs.values()}
    assert len(results) == len(jobs)
    assert {id: model["parent_id"] for id, model in _listed(cluster, "models").items()} == parents | results
    assert _listed(cluster, "datasets").keys() == {each["dataset_id"] for each in inputs}
    return jobs


def _check_ending(cluster, job, recipe):
    def get(part, **params):
        return cluster.ask("GET", f"/v1/jobs/{job['id']}/{part}", params=params)[0]

    curves = {per: get("curves", per=per).json()["curves"] for per in ("epoch", "step")}
    ending = workload.ending(job, get("model").content, curves)
    differing = [name for name, calm in recipe.ending.items() if ending[name] != calm]
    shown = {name: (ending[name], recipe.ending[name]) for name in differing if name != "curves"}
    assert not differing, f"{job['id']}, after {job['attempt']} attempts at {recipe.spec}: {differing} {shown}"


def _check_nothing_is_left(cluster):
    for kind in ("jobs", "models", "datasets"):
        for id in _listed(cluster, kind):
            cluster.ask("DELETE", f"/v1/{kind}/{id}")
    _wait_until_none(cluster.api.stored_files)
    eventually(cluster.is_up)  # or SIGTERM could come before there is a handler for it
    assert cluster.stop() == [0] * len(cluster.programs)
    _wait_until_none(cluster.survivors)
    assert [path.name for path in (cluster.api.data_dir / "storage" / "scratch").iterdir()] == ["lock"]


def _wait_until_none(leftovers):
    try:
        eventually(lambda: not leftovers())
    except AssertionError:
        raise AssertionError(f"left behind: {leftovers()}") from None


def _listed(cluster, kind):
    items, params = {}, {}
    while True:
        page = cluster.ask("GET", f"/v1/{kind}", params=params)[0].json()
        items |= {item["id"]: item for item in page["items"]}
        if not page["next_cursor"]:
            return items
        params = {"cursor": page["next_cursor"]}
