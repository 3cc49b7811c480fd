"""The manual's links lead somewhere, and the README leads to every page."""

import re

import pytest

from scripts.write_option_tables import with_tables
from tests.support.server import ROOT
from vlm_demo.core.settings import Settings

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"(?s)```.*?```|`[^`\n]*\]\([^`\n]*`", "", page.read_text("utf-8"))


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_option_tables_are_current_and_name_every_setting():
    manual = [page.read_text("utf-8") for page in PAGES]
    assert list(map(with_tables, manual)) == manual, "run scripts/write_option_tables.py"
    for name in Settings.model_fields.keys() - {"limits"}:
        assert re.search(rf"--{name.replace('_', '-')}`|{name.upper()}`", "".join(manual)), name


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= set(links(PAGES[0]))
