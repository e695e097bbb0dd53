import json
import re
import runpy

import pytest

from onnxfit.settings import Settings
from onnxfit.spec import JobSpec
from tests.end_to_end.manual.pages import BLOCK, PAGES, ROOT, blocks, name_of


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in re.findall(r"^#+ (.+)", prose(page), re.M)
    }


def test_references_are_those_of_the_code():
    refreshed = runpy.run_path(f"{ROOT}/docs/generate.py")["refreshed"]

    stale = [name_of(page) for page in PAGES if refreshed(text := page.read_text(encoding="utf-8")) != text]

    assert stale == [], "run `make docs`"
    settings = prose(ROOT / "docs" / "settings.md")
    assert [name for name in Settings.model_fields if f"| `ONNXFIT_{name.upper()}` |" not in settings] == []


def test_links_lead_somewhere_and_the_readme_reaches_every_page():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{name_of(page)}: {path}#{anchor}")

    assert broken == []
    assert [page for page in PAGES[1:] if f"({name_of(page)})" not in prose(PAGES[0])] == []


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "json")], ids=name_of)
def test_each_json_block_is_a_spec_or_an_answer(page):
    for code in blocks(page, "json"):
        given = json.loads(code if code.startswith("{") else f"{{{code}}}")
        if page.name != "api.md":  # which shows answers
            assert JobSpec.model_validate({"model_id": "", "dataset_id": ""} | given).model_fields_set >= given.keys()
