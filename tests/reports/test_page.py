"""The page, in a real browser."""

import io
from dataclasses import replace

import pytest
from PIL import Image

from tests.reports import incidents
from tests.reports.browser import chromium
from tests.reports.incidents import BUNDLE, RECORD, batch_of, report

pytestmark = pytest.mark.slow
NASTY = "</title></style><img src=x onerror=alert(1)><script>alert(2)</script>&amp;{{7*7}}\u202e"
# Labels that overlap each other, or that leave their figure.
ILLEGIBLE = """[...document.querySelectorAll('svg')].flatMap(svg => {
  const frame = svg.getBoundingClientRect();
  const labels = [...svg.querySelectorAll('text')].filter(each => each.textContent)
    .map(each => [each.textContent, each.getBoundingClientRect()]);
  const overlap = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 0
    && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 3;
  return labels.filter(([, box], at) => box.left < frame.left - 1 || box.right > frame.right + 1
    || box.top < frame.top - 1 || box.bottom > frame.bottom + 1
    || labels.slice(0, at).some(([, other]) => overlap(box, other))).map(([text]) => text);
})"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    sources = {"small": BUNDLE, "large": incidents.large(folder / "large")}
    return {name: report(path, folder / f"{name}.html") for name, path in sources.items()}


def middle(browser, selector, text=""):
    found = f"[...document.querySelectorAll('{selector}')].find(e => e.textContent == '{text}')"
    box = browser.evaluate(f"{found}.getBoundingClientRect().toJSON()")
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def picture(browser):
    return Image.open(io.BytesIO(browser.screenshot())).convert("RGB")


def is_red(colour):
    return colour[0] > 200 and colour[1] < 120


@pytest.mark.parametrize("name", ["small", "large"])
@pytest.mark.parametrize("width", [1040, 390])
def test_four_legible_figures_and_no_network(browser, pages, name, width):
    browser.open(pages[name], width=width)
    figures = "[...document.querySelectorAll('svg')].map(each => each.closest('section').id)"
    assert browser.evaluate(figures) == ["peaks", "damage", "batch", "ranks"]
    assert browser.evaluate(ILLEGIBLE) == []
    assert browser.evaluate("document.documentElement.scrollWidth") <= width
    urls = {each["request"]["url"] for each in browser.named("Network.requestWillBeSent")}
    assert urls - {"data:,"} == {pages[name].as_uri()}
    assert browser.named("Log.entryAdded") == []  # such as a load that the page's policy blocked
    assert pages[name].stat().st_size < 500_000


@pytest.mark.parametrize(("scheme", "is_light"), [("light", True), ("dark", False)])
def test_the_figures_show_the_fault_where_it_is(browser, pages, scheme, is_light):
    browser.open(pages["large"], scheme=scheme)
    image = picture(browser)
    assert (min(image.getpixel((2, 2))) > 200) == is_light

    x, y = middle(browser, "#peaks .ring")
    assert y == pytest.approx(middle(browser, "#peaks text", "layer 31")[1], abs=2)
    above, below, before = (x, y - 10), (x, y + 10), (x - 12, y + 20)
    assert [is_red(image.getpixel(at)) for at in (above, below, before)] == [False, True, False]

    (ten, _), (twelve, _) = (middle(browser, "#damage text", head) for head in ("10", "12"))
    _, row = middle(browser, "#damage text", "row 17")
    heads = (ten, (ten + twelve) / 2, twelve)
    assert [is_red(image.getpixel((at, row))) for at in heads] == [False, True, False]
    assert row < middle(browser, "#damage text", "Padding")[1]

    hit = middle(browser, "#batch text", "65,553")[0]
    assert middle(browser, "#batch text", "0")[0] < hit < middle(browser, "#batch text", "20")[0]

    x, y = middle(browser, "#ranks circle.origin")
    assert y == pytest.approx(middle(browser, "#ranks text", "rank 5")[1], abs=2)
    assert x < middle(browser, "#ranks circle.victim")[0]
    assert browser.evaluate("document.querySelectorAll('#ranks circle.victim').length") == 7


def test_users_text_stays_text(browser, tmp_path):
    origin = replace(RECORD.origin, site=NASTY, backend=NASTY, layer=None)
    changes = {"batch": batch_of(NASTY), "evidence": [NASTY], "cause": NASTY, "origin": origin}
    folder = incidents.small(tmp_path / "in", environment={"model": NASTY, NASTY: 1}, **changes)
    browser.open(report(folder, tmp_path / "page.html"))
    assert browser.evaluate("document.querySelectorAll('img, script, a').length") == 0
    shown = NASTY.replace("\u202e", r"\u202e")
    assert browser.evaluate("document.querySelector('#finding code').textContent") == shown
    assert browser.evaluate("document.querySelector('#batch td code').textContent") == "<request 1>"
    assert shown in browser.evaluate("document.title")
    assert "\u202e" not in browser.evaluate("document.documentElement.textContent")


def test_what_cannot_be_drawn_is_named(browser, tmp_path):
    folder = incidents.small(tmp_path / "in", environment={"parallel": {"world_size": 2}})
    browser.open(report(folder, tmp_path / "page.html"))
    text = browser.evaluate("document.body.innerText")
    for gap in ("has no timeline", "has no snapshot to draw it from", "no record in this copy"):
        assert gap in text
