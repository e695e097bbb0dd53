"""Each kind of text job, from a dropped folder and file to its scores."""

import pytest
from playwright.sync_api import expect

from tests.api.dashboard.browsing import button, card, drafted, drop, edit_json, opened_job, visit
from tests.text.folders import write_job

# For each job, a part of its plan and the title of its first score.
SHOWN = {
    "tagging": ("words, with each tag on its word's first token", "Entity F1"),
    "chats": ("messages, up to 1,024 tokens", "Loss"),
    "completions": ("prompt, completion, up to", "Loss"),
    "pairs": ("anchor with positive", "nDCG@10"),
    "triples": ("anchor with positive, against negative", "nDCG@10"),
    "scored pairs": ("sentence1 with sentence2", "Spearman"),
    "reranking": ("whole groups by query", "nDCG@10"),
}


@pytest.mark.parametrize("name", SHOWN)
def test_a_text_job_starts_from_its_files(page, project, tmp_path, name):
    model, data = write_job(name, tmp_path)
    planned, score = SHOWN[name]
    visit(page, "/")

    with page.expect_file_chooser() as opened:
        button(page, "Choose a model's folder").click()
    opened.value.set_files(model)
    drop(page.locator("h1"), {data.name: data.read_bytes()})
    if name == "tagging":
        button(page, "Give the model the data's classes").click()
    if name == "chats":
        page.get_by_label("LoRA").check()
        assert drafted(page)["lora"] == {}
    edit_json(page, epochs=2, optimizer={"learning_rate": 0.01}, compile="off")
    expect(card(page, "Plan")).to_contain_text(planned)
    button(page, "Train").click()

    assert project.wait(opened_job(page))["status"] == "succeeded"
    expect(page.get_by_role("region", name="Before and after").locator("dt").first).to_have_text(score)
