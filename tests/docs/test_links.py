"""Every link in the manual, and every page that the code names, leads somewhere."""

import re

import pytest

from tests.docs.pages import MANUAL, README, ROOT, prose


def links(page):
    return [each for each in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in each]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each).lower().replace(" ", "-") for each in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", [README, *MANUAL], ids=lambda page: page.name)
def test_a_pages_links(page):
    assert [link for link in links(page) if not leads_somewhere(page, link)] == []


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in MANUAL} <= set(links(README))


def test_the_pages_that_the_code_names():
    named = {
        (file.name, page)
        for folder in ("msgxfer", "examples", "benchmarks", "scripts", "tests")
        for pattern in ("*.py", "*.pyx", "*.sh")
        for file in (ROOT / folder).rglob(pattern)
        for page in re.findall(r"docs/[\w-]+\.md", file.read_text())
    }
    assert named
    assert [(file, page) for file, page in named if not (ROOT / page).exists()] == []
