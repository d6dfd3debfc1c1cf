"""The page, in a real Chromium. Every test also fails on a script error or a further load."""

import re
from pathlib import Path

import pytest

import ts_wire
from benchmarks.fleet import Fleet
from tests.capture.builders import batch, received, request, sent
from tests.peers.browser import LAPTOP, chromium, page_of
from ts_wire.capture import RecordingWriter

MARKUP = "</script><!--<script><img src=x onerror=alert(1)>$script"


@pytest.fixture(scope="module")
def tab():
    """One tab, and a list of all that goes wrong in it."""
    with chromium() as browser:
        page, troubles = browser.new_page(viewport=LAPTOP, offline=True), []
        page.on("pageerror", lambda error: troubles.append(error.stack))
        page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda said: said.type == "error" and troubles.append(said.text))
        page.on("request", lambda load: load.url.endswith("page.html") or troubles.append(load.url))
        yield page, troubles


@pytest.fixture
def show(tab, tmp_path):
    """Return a function that opens the page of a capture, or of some messages."""
    page, troubles = tab
    troubles.clear()

    def open_page(capture, color_scheme="light"):
        if not isinstance(capture, Path):
            messages, capture = capture, tmp_path / "made-up.tswire"
            with RecordingWriter(capture) as writer:
                for message in messages:
                    writer.write(message)
        page.emulate_media(color_scheme=color_scheme)
        page.goto(page_of(capture, tmp_path))
        return page

    yield open_page
    assert troubles == []


@pytest.fixture
def stock(shared):
    return shared / "captures/stock_engine.pcap"


def label(page, pattern):
    return page.locator("#lanes text", has_text=re.compile(pattern))


def click_on(page, locator):
    box = locator.bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)


def in_view(page):
    return [float(number) for number in re.findall(r"[\d.]+", page.inner_text("#range"))]


def column(page, title):
    position = page.locator("th").all_inner_texts().index(title)
    return page.locator(f"td:nth-child({position + 1})").all_inner_texts()


def contrast(page, selector):
    """The ratio of WCAG 2 between an element's text and the card behind it."""
    colours = page.eval_on_selector(
        selector, "node => [getComputedStyle(node).fill, getComputedStyle(chart).backgroundColor]"
    )
    dark, light = sorted(map(luminance, colours))
    return (light + 0.05) / (dark + 0.05)


def luminance(colour):
    red, green, blue = ((int(each) / 255) ** 2.2 for each in re.findall(r"\d+", colour)[:3])
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_first_screen_shows_the_stall_its_cause_and_the_refused_flush(show, stock, scheme):
    page = show(stock, color_scheme=scheme)
    wanted = [r"stalled 1\.5\d s: .*paused", r"paused \(keep\) since #28", "#32 FlushCache refused"]
    findings = page.locator("#findings").bounding_box()
    for pattern in wanted:
        box = label(page, pattern).bounding_box()
        assert findings["y"] < box["y"] < LAPTOP["height"] - box["height"]
    assert page.evaluate("document.documentElement.scrollWidth") <= LAPTOP["width"]
    ground = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (luminance(ground) < 0.1) == (scheme == "dark")
    assert min(contrast(page, f"#lanes text.{kind}") for kind in ("faint", "fault")) > 4.5


def test_finding_leads_to_its_place_and_its_fields(show, stock):
    page = show(stock)
    page.locator("#findings button", has_text="#124").click()
    start, end = in_view(page)
    assert 1.8 < start < 1.856 < end
    assert page.locator("#lanes .selection").count() == 1
    details = page.inner_text("#details")
    assert re.search(r"#124 ResumeMemoryOccupationReqInput.*tags\s+\['weights'\]", details, re.S)
    assert re.search(r"#125 ResumeMemoryOccupationReqOutput.*success\s+false", details, re.S)


@pytest.mark.parametrize(
    ("pattern", "field"),
    [
        ("^paused .keep.", r"mode\s+'keep'"),
        ("FlushCache refused", r"success\s+false"),
        ("stalled", r"max_new_tokens\s+60"),
    ],
)
def test_anything_on_the_timeline_leads_to_its_fields(show, stock, pattern, field):
    page = show(stock)
    click_on(page, label(page, pattern))
    assert re.search(field, page.inner_text("#details"))


def test_keyboard_alone_reaches_everything(show, stock):
    page = show(stock)
    press = page.keyboard.press
    press("Tab")
    press("Enter")
    assert page.evaluate("document.activeElement.id") == "details"
    assert "FlushCacheReqOutput" in page.inner_text("#details")
    press("Escape")
    assert page.is_hidden("#details")
    assert "#32" in page.evaluate("document.activeElement.textContent")
    press("0")
    press("+")
    start, end = in_view(page)
    assert end - start == pytest.approx(1.878 / 2, abs=0.05)
    press("ArrowRight")
    assert in_view(page)[0] > start
    press("0")
    visited = []
    for _ in range(8):
        press("n")
        visited.append(page.text_content("#announcer"))
    assert "#32 FlushCache refused" in visited
    press("p")
    assert page.text_content("#announcer") == visited[-2]
    press("/")
    page.keyboard.type("32efe0")
    assert column(page, "Id") == []
    press("Backspace")
    assert column(page, "Output") == ["60"]
    page.focus("td button")
    press("Enter")
    assert "stalled 1.51 s" in page.inner_text("#details")


def test_dragging_and_the_wheel_zoom(show, stock):
    page = show(stock)
    box = page.locator("#throughput").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.85, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.95, box["y"] + 50)
    page.mouse.up()
    start, end = in_view(page)
    assert 1.5 < start < end < 1.85
    page.mouse.move(box["x"] + box["width"] * 0.4, box["y"] + 50)
    assert re.search(r"[34]\d\d tokens a second", page.inner_text("#tip"))
    before = page.inner_text("#range")
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.locator("#range", has_not_text=before).wait_for()
    assert start < in_view(page)[0] < in_view(page)[1] < end


def test_table_sorts_and_finds_a_shortened_id(show, stock):
    page = show(stock)
    assert column(page, "Took")[0] == "1.67 s"
    page.get_by_role("button", name="Output").click()
    assert column(page, "Output") == ["60", "40", "4", "3"]
    page.get_by_role("button", name="Output").click()
    assert column(page, "Output") == ["3", "4", "40", "60"]
    page.fill("#search", "'384681b764284acf9...3680fbc2'")
    assert column(page, "Output") == ["40"]


def test_text_from_the_wire_stays_text(show):
    page = show(
        [
            sent(request(MARKUP, input_text=MARKUP), 0, 1.0),
            received(batch({MARKUP: MARKUP}), 0, 2.0),
            sent(ts_wire.ControlCall(call_id=1, method=MARKUP, args=[{MARKUP: MARKUP}]), 0, 3.0),
            received(ts_wire.ControlReplySlim(call_id=1, success=False, message=MARKUP), 0, 4.0),
        ]
    )
    assert column(page, "Id") == [MARKUP]
    page.locator("#findings button", has_text="refusal").click()
    assert MARKUP in page.inner_text("#details")
    page.locator("td button").click()
    assert MARKUP in page.inner_text("#details")
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)


def test_vllm_is_shown_in_its_own_words(show, shared):
    page = show(shared / "captures/vllm.pcap")
    assert page.inner_text("#overview").startswith("vLLM")
    assert len(column(page, "Id")) == 4
    page.locator("td button").first.click()
    assert "EngineCoreRequest" in page.inner_text("#details")


def test_every_shared_input_gives_a_page_whose_findings_all_open(show, shared):
    kinds = (".pcap", ".jsonl", ".tswire", ".log", ".hex", ".txt")
    folders = (shared / "captures", shared / "field_inputs")
    for capture in (
        path for folder in folders for path in folder.iterdir() if path.suffix in kinds
    ):
        page = show(capture)
        page.evaluate("document.querySelectorAll('#findings button').forEach((b) => b.click())")
        page.keyboard.press("n")
        assert not re.search(r"NaN s|undefined|Infinity|\bnull\b", page.inner_text("main")), capture


def test_large_capture_says_what_it_left_out(show):
    page = show(Fleet(3500, running=16))
    assert re.search(r"holds [\d,]+ of the 3,500 requests", page.inner_text("#omissions"))
    assert page.locator("#lanes text", has_text="engine").count() == 4
    page.locator("td button").first.click()
    assert re.search(r"finished_reasons\[\d+\]\s+'length'", page.inner_text("#details"))
    height = page.locator("#lanes").bounding_box()["height"]
    page.get_by_role("button", name="Expand rows").click()
    assert page.locator("#lanes").bounding_box()["height"] > 1.5 * height
    shown = page.locator("#findings button:visible").count()
    page.click("#more-findings")
    assert page.locator("#findings button:visible").count() > shown
