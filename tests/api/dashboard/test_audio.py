"""Audio on a dataset's page, and on the way to a job."""

from playwright.sync_api import expect

from tests.api.dashboard.browsing import button, card, visit
from tests.audio.sounds import as_files, classifier, hums
from tests.data.images.pictures import zipped


def test_a_dataset_shows_its_clips_and_a_job_asks_for_their_rate(page, project):
    dataset = project.upload_dataset(zipped(as_files(hums())), "hums.zip")
    model = project.upload_model(classifier())

    visit(page, f"/datasets/{dataset['id']}")
    expect(card(page, "Classes")).to_contain_text("Clips")
    expect(card(page, "First rows")).to_contain_text("8,000 Hz, mono")

    visit(page, f"/?model={model['id']}&dataset={dataset['id']}")
    expect(card(page, "Plan")).to_contain_text("does not state the sample rate")
    card(page, "Audio").get_by_label("Sample rate in Hz").fill("8000")
    expect(card(page, "Plan")).to_contain_text("audio, at 8,000 Hz")
    expect(button(page, "Train")).to_be_enabled()
