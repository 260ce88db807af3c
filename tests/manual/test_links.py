"""Every link in the manual, and into it, leads to a page and a heading that exist."""

import re

import pytest

from tests.support.nats_server import ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page):
    """The page without its fenced blocks, where a line that starts with # is no heading."""
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def links(page):
    """The file and the anchor of each relative link."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / name).resolve() if name else page, anchor) for name, anchor in found]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page).lower(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles}


def broken(targets):
    return [
        f"{path}#{anchor}"
        for path, anchor in targets
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    assert broken(links(page)) == []


def test_links_from_messages_and_shipped_files_lead_somewhere():
    files = [*ROOT.glob("relay/**/*.py"), *ROOT.glob("deploy/**/*.*"), *ROOT.glob("systemd/*")]
    text = "\n".join(file.read_text("utf-8") for file in files)
    found = re.findall(r"(docs/[\w/-]+\.md)#?([\w-]*)", text)
    assert found
    assert broken((ROOT / name, anchor) for name, anchor in found) == []


@pytest.mark.parametrize(
    ("index", "folder"),
    [
        ("README.md", "docs"),
        ("docs/operations.md", "docs/operations"),
        ("docs/reference/README.md", "docs/reference"),
    ],
)
def test_every_page_is_in_its_index(index, folder):
    listed = {path for path, _ in links(ROOT / index)}
    assert set((ROOT / folder).glob("*.md")) - listed - {ROOT / index} == set()
