"""A page with every section, in Chromium."""

import re
import shutil

import pytest
from report_pools import MARKUP, Ranked

import dataselect

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
OUTSIDE = """[...document.querySelectorAll('body *')].filter(each => {
  const box = each.getBoundingClientRect();
  return box.width && !each.closest('.scroll') && (box.left < 0 || box.right > innerWidth);
}).map(each => each.outerHTML.slice(0, 80))"""
OVERLAPPING = """[...document.querySelectorAll('.frame')].flatMap(frame => {
  const boxes = [...frame.querySelectorAll('text')].map(each => each.getBoundingClientRect());
  return boxes.filter((a, at) => boxes.slice(0, at).some(
    b => a.left < b.right && b.left < a.right && a.top + 2 < b.bottom && b.top + 2 < a.bottom));
})"""


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture(scope="module")
def opened(browser, tmp_path_factory, backbone):
    """The page, and all that it requested or complained of."""
    ranked = Ranked.make(tmp_path_factory.mktemp("ranked"), backbone)
    shared = {"model": backbone, "work": ranked.work}
    dataselect.mimic_train(epochs=2, **shared)
    dataselect.evaluate(ranked.manifest, test=ranked.test, group="label", seeds=2, **shared)
    page, events = browser.new_page(), []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.goto(f"file://{dataselect.report(ranked.manifest, work=ranked.work).path}")
    return page, events


def test_it_needs_nothing_else_and_runs_nothing(opened):
    page, events = opened
    assert events == [page.url] and page.title() == "keep.parquet · dataselect report"
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) > 40 and set(widths) == {224}
    assert MARKUP in page.inner_text("#picks")
    assert page.evaluate("[...document.links].every(link => document.querySelector(link.hash))")


@pytest.mark.parametrize("width", [340, 780, 1400])
def test_it_fits_the_screen_and_its_plots_stay_legible(opened, width):
    page, _ = opened
    page.set_viewport_size({"width": width, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.evaluate(OUTSIDE) == page.evaluate(OVERLAPPING) == []
    assert min(label.bounding_box()["height"] for label in page.locator("svg text").all()) >= 11
    frame, marks = (
        page.locator(f"#gain {part}").first.bounding_box() for part in (".frame > svg", "path.line")
    )
    assert marks["width"] > 0.8 * frame["width"] > 150


def test_the_heat_maps_can_be_switched_off(opened):
    page, _ = opened
    opacity = lambda: page.locator("#concepts .heat").last.evaluate("map => getComputedStyle(map).opacity")  # noqa: E731
    assert opacity() == "1"
    page.click("label[for=show-heat]")
    assert opacity() == "0"
    page.click("label[for=show-heat]")


def test_it_prints_on_a_few_sheets(opened):
    page, _ = opened
    assert 2 <= len(re.findall(rb"/Type /Page\b", page.pdf(format="A4"))) <= 8
    page.emulate_media(media="print")
    assert not page.locator("nav").is_visible() and page.locator("#support svg").first.is_visible()
    page.emulate_media(media="screen")
