from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from tests import models
from tests.service import Service, as_bytes, refusal

CLIENTS = 12


def race(services, route, requests):
    """Each client sends one of `requests` to one of `services`, all at once and with one key."""
    barrier = Barrier(CLIENTS)

    def send(client):
        which = client // 2 % len(requests)
        barrier.wait()
        key = {"Idempotency-Key": f"one of {len(requests)}"}
        return which, services[client % 2].http.post(route, headers=key, **requests[which])

    with ThreadPoolExecutor(CLIENTS) as pool:
        return list(pool.map(send, range(CLIENTS)))


@pytest.mark.slow
def test_key_gives_one_answer_in_a_race_across_two_api_processes(tmp_path, database_url):
    settings = {"database_url": database_url, "workers": 0}
    with Service(tmp_path, **settings) as first, Service(tmp_path, **settings) as second:

        def made_once(route, requests):
            before = len(first.get(route)["items"])
            answers = race([first, second], route, requests)
            (winner,) = {which for which, response in answers if response.is_success}
            (answer,) = {(response.status_code, response.text) for which, response in answers if which == winner}
            for which, response in answers:
                assert which == winner or refusal(response)["code"] == "idempotency_key_reused"
            assert len(first.get(route)["items"]) == before + 1, answer
            return first.get(route)["items"][0]["id"]

        for bodies in (range(1), range(2)):
            model = made_once("/v1/models", [{"content": as_bytes(models.mlp(seed=seed))} for seed in bodies])
            tables = [("data.npz", as_bytes(models.regression(seed=seed))) for seed in bodies]
            data = made_once("/v1/datasets", [{"files": {"file": table}} for table in tables])
            made_once("/v1/jobs", [{"json": {"model_id": model, "dataset_id": data, "seed": seed}} for seed in bodies])
