"""The HTML report, in a real browser."""

import re
import shutil

import pytest
from harness import STORED_RUN, required
from playwright.sync_api import sync_playwright
from rank_logs import new_run, skipping_job
from sample_verdicts import HOSTILE, verdict_with

from torchsan.findings import Chart, Series, Verdict
from torchsan.report.as_html import as_html
from torchsan.report.printable import printable
from torchsan.runlog import RunDirectory
from torchsan.supervisor import judge

COLOURS = """() => [...document.querySelectorAll("body *")]
    .filter(element => element.checkVisibility() && [...element.childNodes].some(node => node.data?.trim()))
    .map(element => {
        const style = getComputedStyle(element);
        let behind = element;
        while (!getComputedStyle(behind).backgroundColor.startsWith("rgb(")) behind = behind.parentElement;
        return [element.ownerSVGElement ? style.fill : style.color, getComputedStyle(behind).backgroundColor];
    })"""


@pytest.fixture(scope="module")
def browser():
    found = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    program = required(found, "put Chromium on the PATH to test the HTML report")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program).new_page()


@pytest.fixture
def show(browser, tmp_path):
    """Every page must come up with no request, no dialog and no complaint."""
    events = []

    def note(event):
        events.append(getattr(event, "url", event))

    def show(verdict, scheme="light", width=1000):
        (tmp_path / "report.html").write_text(as_html(verdict), encoding="utf-8")
        browser.emulate_media(color_scheme=scheme)
        browser.set_viewport_size({"width": width, "height": 800})
        browser.goto((tmp_path / "report.html").as_uri())
        assert browser.evaluate("document.documentElement.scrollWidth") <= width
        return browser

    kinds = "request", "dialog", "console", "pageerror"
    for kind in kinds:
        browser.on(kind, note)
    yield show
    for kind in kinds:
        browser.remove_listener(kind, note)
    assert set(events) == {(tmp_path / "report.html").as_uri()}


@pytest.fixture
def hang(tmp_path):
    run = new_run(tmp_path / "run")
    skipping_job(run, tmp_path / "train.py", world=64, skipping=[7, 40])
    return judge([run])


def texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_text_contents()]


def test_finding_with_its_source_and_the_tensors_path(show):
    page = show(judge([RunDirectory(str(STORED_RUN))]))
    assert texts(page, "h1") == ["1 error"]
    assert texts(page, ".main mark") == ["torch.zeros(x.shape)"]
    assert texts(page, "ins") == ["13 + out = torch.zeros(x.shape, device=x.device)"]
    assert texts(page, ".path th") == ["cpu", "cuda:0"]
    rows = [row.locator(".track b").all_text_contents() for row in page.locator(".path tr:has(.track)").all()]
    assert rows == [[""], ["", "←"], ["✕", "✕"]]


@pytest.mark.parametrize("width", [1000, 380])
def test_timeline_of_64_ranks(show, hang, width):
    page = show(hang, width=width)
    assert texts(page, ".lanes h4") == ["ranks 0-6, 8-39, 41-63", "ranks 7, 40"]
    assert texts(page, ".timeline > .lane li")[-1] == "batch train.py:1"
    assert texts(page, ".lanes .lane:last-child li") == ["end of data train.py:1", "waits in barrier() train.py:5"]
    assert texts(page, ".parted")[0].endswith("train.py:2 if not keep:")
    assert (page.locator(".ranks li").count(), texts(page, ".ranks .colour-1")) == (64, ["7", "40"])
    assert page.locator(".timeline").bounding_box()["height"] < 800


def test_curves_are_drawn_to_scale_and_break_off_at_nan(show):
    series = [Series("a", [4.0, 2.0, 1.0, 0.0]), Series("b", [4.0, 3.0, None, 3.0])]
    page = show(Verdict(charts=[Chart("loss", "step", list("0123"), series)], headline="the runs agree"))
    a, b = page.locator(".curve").all()
    heights = [dot.bounding_box()["y"] for dot in a.locator("circle").all()]
    assert heights[1] - heights[0] == pytest.approx(2 * (heights[2] - heights[1]), abs=1)
    assert heights == sorted(set(heights))
    assert (b.locator("polyline").count(), texts(page, ".not-finite")) == (2, ["b, step 2: not finite"])


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_enough_contrast(show, scheme):
    def luminance(colour):
        channels = [int(value) / 255 for value in re.findall(r"\d+", colour)]
        red, green, blue = (c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels)
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05

    pairs = [tuple(map(luminance, pair)) for pair in show(verdict_with("text"), scheme).evaluate(COLOURS)]
    text, background = pairs[0]
    assert (text > background) == (scheme == "dark")
    assert min(max(pair) / min(pair) for pair in pairs) >= 4.5  # WCAG's level AA.


def test_users_text_stays_text(show):
    tags = "[...document.querySelectorAll('*')].map(element => element.tagName + element.getAttributeNames())"
    harmless = show(verdict_with("x" * len(HOSTILE))).evaluate(tags)
    page = show(verdict_with(HOSTILE))
    assert page.evaluate(tags) == harmless
    assert page.locator("h2").first.text_content() == printable(HOSTILE)
    assert not {"\x1b", "\x07", "\u202e"} & set(page.content())
