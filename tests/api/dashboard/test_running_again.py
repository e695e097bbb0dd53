"""Run again starts from what the user asked for."""

from types import SimpleNamespace
from uuid import uuid4

import pytest
from playwright.sync_api import expect

from tests import models
from tests.api.dashboard.browsing import button, card, drafted, link, new_key, opened_job, visit

ASKED = {"target": "kind", "seed": 7, "compile": "off", "validation": {"fraction": 0.25}}


def table(columns, kinds):
    data = models.classification(rows=80, features=2)
    rows = [f"{a:.3f},{b:.3f},{kinds[kind]}" for (a, b), kind in zip(*data.values(), strict=True)]
    return "\n".join([f"{columns},kind", *rows]).encode()


@pytest.fixture(scope="module")
def stored(service):
    """A job that chose its own rate, and other files."""
    secret = new_key(service, uuid4().hex)
    client = service.with_key(secret)
    model = client.upload_model(models.mlp((2, 8, 3)), "net.onnx")["id"]
    plants = client.upload_dataset(table("height,width", ["fern", "moss", "vine"]), "plants.csv")["id"]
    birds = client.upload_dataset(table("wing,beak", ["crow", "gull", "wren"]), "birds.csv")["id"]
    other_model = client.upload_model(models.mlp((2, 4, 3), seed=1), "other.onnx")["id"]
    job, _ = client.train(model, plants, name="net on plants", epochs=2, optimizer={"kind": "adam"}, **ASKED)
    yield SimpleNamespace(secret=secret, client=client, job=job, birds=birds, other_model=other_model)
    client.http.close()


@pytest.fixture(autouse=True)
def signed_in(page, stored):
    page.context.add_init_script(f"sessionStorage.setItem('onnxfit.key', '{stored.secret}')")


def run_again(page, job_id):
    visit(page, f"/jobs/{job_id}")
    link(page, "Run again").click()
    expect(page.locator("h1")).to_have_text("Train a model")


def change(page, noun, id):
    button(page, f"Change the {noun}").click()
    page.get_by_label(f"Stored {noun}s").select_option(id)
    button(page, f"Use this {noun}").click()


def answer_with(page, job):
    """The service then seems to have stored the job so."""
    page.route(f"**/v1/jobs/{job['id']}", lambda route: route.fulfill(json=job))


def test_other_data_gets_its_own_rate_classes_inputs_and_name(page, stored):
    run_again(page, stored.job["id"])

    change(page, "dataset", stored.birds)

    assert drafted(page) == ASKED | {"epochs": 2, "optimizer": {"kind": "adam"}}
    for choice in ("X ← wing, beak", "crow", "a rate found by trial"):
        expect(card(page, "Plan")).to_contain_text(choice)
    expect(page.get_by_label("Name of the job")).to_have_attribute("placeholder", "net on birds")


def test_users_own_choices_stay_while_they_apply(page, stored):
    own = ASKED | {"name": "spring on the hill", "optimizer": {"learning_rate": 0.05}}
    of_the_files = {"inputs": {"X": ["width", "height"]}, "classes": ["vine", "moss", "fern"], "mismatch": "train"}
    answer_with(page, stored.job | {"request": own | of_the_files})
    run_again(page, stored.job["id"])
    assert drafted(page) == own | of_the_files

    change(page, "dataset", stored.birds)
    expect(page.locator("main")).to_contain_text("for other files or columns: mismatch, inputs.X.")
    button(page, "Leave the spec's classes out").click()
    assert drafted(page) == own | {"inputs": {}}

    run_again(page, stored.job["id"])
    change(page, "model", stored.other_model)
    assert drafted(page) == own | {"inputs": of_the_files["inputs"]}
    page.get_by_label("Column to predict").select_option("width")
    assert drafted(page)["inputs"] == {}


def test_resumed_job_is_run_again_from_the_start(page, stored):
    visit(page, f"/?resume={stored.job['id']}")
    page.get_by_label("Epochs").fill("3")
    button(page, "Train").click()
    resumed = stored.client.wait(opened_job(page))
    assert resumed["spec"]["resume_from"] == stored.job["id"]

    run_again(page, resumed["id"])

    assert drafted(page) == ASKED | {"epochs": 3, "optimizer": {"kind": "adam"}}


@pytest.mark.slow
def test_resuming_is_said_and_ends_with_another_model(page, stored):
    visit(page, f"/?resume={stored.job['id']}")
    expect(page.locator("main")).to_contain_text(f"goes on from the checkpoint of {stored.job['id']}")

    change(page, "model", stored.other_model)

    assert not drafted(page).keys() & {"resume_from", "optimizer"}
    expect(page.locator("main")).not_to_contain_text("goes on from the checkpoint")


@pytest.mark.parametrize(
    "has_request", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["from 0.1.0", "resumed from a deleted job"]
)
def test_choices_that_may_not_be_the_users_hold_only_for_the_same_files(page, stored, has_request):
    spec = stored.job["spec"] | {"resume_from": "job_" + "0" * 16}
    answer_with(page, stored.job | {"spec": spec, "request": spec if has_request else None})
    run_again(page, stored.job["id"])
    assert "resume_from" not in drafted(page)
    assert drafted(page)["optimizer"] == spec["optimizer"]
    page.get_by_label("Epochs").fill("9")
    page.reload()

    change(page, "dataset", stored.birds)

    draft = drafted(page)
    assert not draft.keys() & {"name", "optimizer", "schedule", "inputs", "classes", "losses"}
    assert (draft["epochs"], draft["seed"], draft["target"]) == (9, 7, "kind")
    expect(page.locator("main")).to_contain_text("Cleared, since they were for other files")
    expect(card(page, "Plan")).to_contain_text("X ← wing, beak")
