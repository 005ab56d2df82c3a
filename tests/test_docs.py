"""Every link in the docs, and every page that the code cites, leads somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def leads_nowhere(link, page, base):
    name, _, anchor = link.partition("#")
    target = base / name if name else page
    if not target.exists() or not anchor:
        return not target.exists()
    headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
    return anchor not in {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text())
    assert [link for link in links if leads_nowhere(link, page, page.parent)] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def test_pages_that_the_code_cites():
    files = [*ROOT.glob("configs/*.*")]
    files += [path for part in ("nanprobe", "tools") for path in (ROOT / part).rglob("*.py")]
    cited = {x for path in files for x in re.findall(r"docs/\S+\.md[#\w-]*", path.read_text())}
    assert cited
    assert [link for link in cited if leads_nowhere(link, None, ROOT)] == []
