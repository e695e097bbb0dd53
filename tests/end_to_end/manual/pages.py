"""The manual's pages, and the code that they show."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", ROOT / "SECURITY.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(?P<excuse><!-- not run: .+? -->\n)?```(?P<language>\w*)\n(?P<code>(?s:.*?))^```$", re.MULTILINE)


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page, language):
    """Without those that say why they are not run."""
    found = BLOCK.finditer(page.read_text(encoding="utf-8"))
    return [each["code"] for each in found if each["language"] == language and not each["excuse"]]
