"""The page, in a real Chromium and a real Firefox, which is set to dark.

Every test also fails on a script error, a dialog or a further load.
"""

import functools
import re

import pytest
from selenium.webdriver import Keys

import ts_wire
from benchmarks.browsers import LAPTOP, opened
from benchmarks.fleet import Fleet
from tests.capture.builders import batch, received, request, sent
from tests.peers.browser import Tab, page_of
from ts_wire.capture import CapturedMessage, RecordingWriter

MARKUP = "</script><!--<script><img src=x onerror=alert(1)>$script"
# As the gateway makes them, and two that differ only where a shortened id has its dots.
LONG_IDS = [
    "cmpl-9Y3tgpgGnx877mzIMCtbloBD-01a2acce-1ab6-7472-ac9a-346fca8a2388-0",
    "cmpl-9Y3tgpgGnx877mzIMCtbloBD-01a2acce-1ab6-7472-ac9a-346fca8a2388-1",
    "cmpl-10tgpgGnx877mzIMCtbloBDx-01a2acce-1ab6-7472-ac9a-346fca8a2388-0",
    "cmpl-10tgpgGnx877mzIMCtbloBDx-01a2acce-2cd7-7472-ac9a-346fca8a2388-0",
]


def markup():
    yield sent(request(MARKUP, input_text=MARKUP), 0, 1.0)
    yield received(batch({MARKUP: MARKUP}), 0, 2.0)
    yield sent(ts_wire.ControlCall(call_id=1, method=MARKUP, args=[{MARKUP: MARKUP}]), 0, 3.0)
    yield received(ts_wire.ControlReplySlim(call_id=1, success=False, message=MARKUP), 0, 4.0)


def long_ids():
    yield from (sent(request(rid), 0, 1.0) for rid in LONG_IDS)
    yield received(batch(dict.fromkeys(LONG_IDS, "stop")), 0, 1.5)


def load(version, engine, time):
    body = {"model_path": "/weights", "weight_version": version}
    call = ts_wire.ControlCall(call_id=int(version), method="update_weights_from_disk", args=[body])
    return sent(call, engine, time)


def twelve_engines():
    """Request `req-V-E` runs on engine E with version V of the weights."""
    for version in 2, 12:
        for engine in range(12):
            time, rid = version + engine / 100, f"req-{version}-{engine}"
            reply = ts_wire.ControlReplySlim(call_id=version, success=True, engine_index=engine)
            ending = "length" if engine % 2 else "stop"
            yield from (load(str(version), engine, time), received(reply, engine, time))
            yield sent(request(rid), engine, time)
            yield received(batch({rid: ending}, engine_index=engine), engine, time + 0.005)


def last_message_is_a_call():
    yield sent(request("a"), 0, 1.0)
    yield received(batch({"a": "stop"}), 0, 1.5)
    yield sent(ts_wire.ControlCall(call_id=1, method="flush_cache", args=[]), 0, 2.0)


def partial_wake():
    """The capture ends long before the patience does."""
    yield sent(ts_wire.ReleaseMemoryOccupationReqInput(), 0, 1.0)
    yield received(ts_wire.ReleaseMemoryOccupationReqOutput(success=True), 0, 1.1)
    yield sent(ts_wire.ResumeMemoryOccupationReqInput(tags=["weights"]), 0, 1.2)
    yield received(ts_wire.ResumeMemoryOccupationReqOutput(success=True), 0, 1.3)
    yield sent(request("held"), 0, 1.4)
    yield sent(ts_wire.IsSleepingReqInput(), 0, 2.4)
    yield received(ts_wire.IsSleepingReqOutput(is_sleeping=True), 0, 2.5)


def replaced_during_a_load():
    registration = ts_wire.EngineCoreReadyResponse(max_model_len=100).encode()
    yield CapturedMessage([registration], 1.0, "input", "engine", 0)
    yield load("2", 0, 2.0)
    yield CapturedMessage([registration], 5.0, "input", "engine", 0)
    yield sent(request("a"), 0, 9.0)
    yield received(batch({"a": "stop"}), 0, 9.1)


def fleet():
    return Fleet(3500, running=16)


@pytest.fixture(scope="module")
def address_of(tmp_path_factory, shared):
    """Return a function that gives the page of a shared capture, or of a function's messages."""
    folder = tmp_path_factory.mktemp("pages")

    @functools.cache
    def address(source):
        if not callable(source):
            return page_of(shared / source, folder)
        capture = folder / f"{source.__name__}.tswire"
        with RecordingWriter(capture) as writer:
            for message in source():
                writer.write(message)
        return page_of(capture, folder)

    return address


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def tab(request):
    with opened(request.param, is_dark=request.param == "firefox") as driver:
        yield Tab(driver)


@pytest.fixture
def show(tab, address_of):
    def open_page(source="captures/stock_engine.pcap"):
        tab.driver.get(address_of(source))
        return tab

    yield open_page
    assert tab.troubles() == []
    tab.driver.get("about:blank")


def contrast(page, selector):
    """The ratio of WCAG 2 between an element's text and the card behind it."""
    script = "return [getComputedStyle(arguments[0]).fill, getComputedStyle(chart).backgroundColor]"
    dark, light = sorted(map(luminance, page.run(script, page.find(selector))))
    return (light + 0.05) / (dark + 0.05)


def luminance(colour):
    red, green, blue = ((int(each) / 255) ** 2.2 for each in re.findall(r"\d+", colour)[:3])
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def focused(page):
    return page.driver.switch_to.active_element


def test_first_screen_shows_the_stall_its_cause_and_the_refused_flush(show):
    page = show()
    wanted = [r"stalled 1\.5\d s: .*paused", r"paused \(keep\) since #28", "#32 FlushCache refused"]
    findings = page.box(page.find("#findings"))
    for pattern in wanted:
        box = page.box(page.find("#lanes text", pattern))
        assert findings["y"] < box["y"] < LAPTOP[1] - box["height"]
    assert page.run("return document.documentElement.scrollWidth") <= LAPTOP[0]
    ground = page.run("return getComputedStyle(document.body).backgroundColor")
    assert (luminance(ground) < 0.1) == (page.driver.name == "firefox")
    assert min(contrast(page, f"#lanes text.{kind}") for kind in ("faint", "fault")) > 4.5


def test_finding_leads_to_its_place_and_its_fields(show):
    page = show()
    page.click("#findings button", "#124")
    start, end = page.in_view()
    assert 1.8 < start < 1.856 < end
    assert len(page.texts("#lanes .selection")) == 1
    details = page.text("#details")
    assert re.search(r"#124 ResumeMemoryOccupationReqInput.*tags\s+\['weights'\]", details, re.S)
    assert re.search(r"#125 ResumeMemoryOccupationReqOutput.*success\s+false", details, re.S)


def test_anything_on_the_timeline_leads_to_its_fields(show):
    page = show()
    for pattern, field in [
        ("^paused .keep.", r"until #35 ResumeSchedulerReqOutput.*mode\s+'keep'"),
        ("FlushCache refused", r"success\s+false"),
        ("stalled", r"max_new_tokens\s+60"),
    ]:
        page.click("#lanes text", pattern)
        assert re.search(field, page.text("#details"), re.S)
    assert "sampling_params.top_p" not in page.text("#details")
    page.click(".defaults summary")
    assert re.search(r"sampling_params.min_p\s+0\.0", page.text("#details"))


def test_dot_of_the_latency_plot_leads_to_its_request(show):
    page = show()
    point_at_highest_dot(page)
    assert "longest gap 1.51 s" in page.text("#tip")
    page.actions().click().perform()
    assert "32efe267968140bfa2872283b6092f2e" in page.text("#details")


def point_at_highest_dot(page):
    """A dot's outline starts at its left, and the first is the legend's."""
    page.run("latency.scrollIntoView({ block: 'center' })")
    outline = page.find("#latency path.stall").get_attribute("d")
    dots = [(float(y), float(x)) for x, y in re.findall(r"M([\d.]+) ([\d.]+)", outline)[1:]]
    box, (y, x) = page.box(page.find("#latency")), min(dots)
    actions = page.actions()
    actions.w3c_actions.pointer_action.move_to_location(
        round(box["x"] + x + 3), round(box["y"] + y)
    )
    actions.perform()


def test_keyboard_alone_reaches_everything(show):
    page = show()
    page.press(Keys.TAB, Keys.ENTER)
    assert focused(page) == page.find("#details")
    assert "FlushCacheReqOutput" in page.text("#details")
    page.press(Keys.ESCAPE)
    assert page.texts("#details") == []
    assert "#32" in focused(page).text
    page.press("0+")
    start, end = page.in_view()
    assert end - start == pytest.approx(1.878 / 2, abs=0.05)
    page.press(Keys.ARROW_RIGHT)
    assert page.in_view()[0] > start
    page.press("0")
    visited = []
    for _ in range(8):
        page.press("n")
        visited.append(page.text("#announcer"))
    assert "#32 FlushCache refused" in visited
    page.press("p")
    assert page.text("#announcer") == visited[-2]
    page.press("/32efe0")
    assert page.column("Id") == []
    assert page.text("#none-found") == "No request on this page matches."
    page.press(Keys.BACKSPACE, Keys.ESCAPE, "+")
    assert (page.column("Output"), len(page.in_view())) == (["60"], 2)
    page.find("td button").send_keys(Keys.ENTER)
    assert "stalled 1.51 s" in page.text("#details")


def test_dragging_and_the_wheel_zoom(show):
    page = show()
    plot = page.find("#throughput")
    page.pointing(plot, across=0.85).click_and_hold().move_by_offset(120, 0).release().perform()
    start, end = page.in_view()
    assert 1.5 < start < end < 1.85
    page.pointing(plot, across=0.4).perform()
    assert re.search(r"[34]\d\d tokens a second", page.text("#tip"))
    turn = {"ctrlKey": True, "deltaY": -100, "clientX": 600}
    page.run("chart.dispatchEvent(new WheelEvent('wheel', arguments[0]))", turn)
    assert start < page.in_view()[0] < page.in_view()[1] < end


def test_table_sorts_and_finds_a_shortened_id(show):
    page = show()
    assert page.column("Took")[0] == "1.67 s"
    page.click("th button", "Output")
    assert page.column("Output") == ["60", "40", "4", "3"]
    page.click("th button", "Output")
    assert page.column("Output") == ["3", "4", "40", "60"]
    page.search("'384681b764284acf9...3680fbc2'")
    assert page.column("Output") == ["40"]


SEARCHES = {
    "engine 1": "2-1 12-1",
    "Engine=1": "2-1 12-1",
    "engine:10 engine: 11": "2-10 2-11 12-10 12-11",
    "2": " ".join(f"2-{engine}" for engine in range(12)),
    "version 12 engine 3": "12-3",
    "engine 3, 12": "12-3",
    "length engine 1 engine 2": "2-1 12-1",
    "req-2-1": "2-1",
    " 'req-2-1' ": "2-1",
    "“req-2-1”": "2-1",
    '"rid": "req-2-1",': "2-1",
    "request 'req-2-1'": "2-1",
    "('req-2-1', 'req-12-5', ...)": "2-1 12-5",
    "-12-1": "12-1 12-10 12-11",
    "req-12…10": "12-10",
    "engine 13": "",
    "version 3": "",
    "constructor": "",
}


def test_search_finds_what_was_meant(show):
    page = show(twelve_engines)
    found = {query: set(page.search(query)) for query in SEARCHES}
    assert found == {query: {f"req-{n}" for n in ids.split()} for query, ids in SEARCHES.items()}
    page.search("length 2 engine 1 engine 3")
    assert page.text("#matches") == "2 of 24, with ending length, version 2, engine 1 or 3"


def test_long_ids_are_told_apart_and_sorted_as_text(show):
    page = show(long_ids)
    page.click("th button", "Id")
    assert page.column("Id") == sorted(LONG_IDS)
    script = (
        "return [...document.querySelectorAll('td')].some((n) => n.scrollWidth > n.clientWidth)"
    )
    assert not page.run(script)
    labels = {text for text in page.texts("#lanes text") if text.startswith("cmpl")}
    assert len(labels) == 4


def test_closing_the_details_goes_back_to_the_row(show):
    page = show(twelve_engines)
    row = page.find("td button", "req-2-7")
    page.run("arguments[0].scrollIntoView({ block: 'center' })", row)
    before = page.box(row)["y"]
    page.click("td button", "req-2-7")
    assert page.box(row)["y"] > before + 100
    page.click("#details button", "×")  # noqa: RUF001
    assert (page.box(row)["y"], focused(page)) == (pytest.approx(before, abs=1), row)


def test_reload_keeps_the_view(show):
    page = show()
    page.click("th button", "Output")
    page.search("engine 0")
    page.click("#findings button", "#124")
    parts = "#range", "#details", "#matches", "#rows"
    before = list(map(page.text, parts))
    page.wait_until(lambda: "select=finding-2" in page.driver.current_url)
    page.driver.refresh()
    assert list(map(page.text, parts)) == before
    page.run("location.hash = 'from=NaN&to=x&select=none&sort=__proto__&rows=-1'")
    page.wait_until(lambda: page.texts("#details") == [])
    assert (page.in_view(), len(page.column("Id"))) == ([], 4)


def test_wait_of_a_call_that_is_the_last_message_is_unknown(show):
    page = show(last_message_is_a_call)
    page.click("#lanes text", "flush_cache")
    assert re.search(r"Waited\s+unknown", page.text("#details"))


def test_load_on_an_engine_that_is_replaced_lasts_until_then(show):
    page = show(replaced_during_a_load)
    page.click("#lanes text", "^loading")
    assert re.search(r"Lasted\s+3.00 s · until #3 EngineCoreReadyResponse", page.text("#details"))


def test_heading_is_green_only_if_the_engines_were_seen_to_be_well(show):
    for source, verdict, is_green in [
        (twelve_engines, "No faults found Ends idle", True),
        ("captures/stock_engine.pcap", "2 faults Ends (idle|gone)", False),
        ("open_faults/paused_idle.tswire", "Ends paused", False),
        ("open_faults/hung_callers_give_up.tswire", "1 fault Ends stalled", False),
        ("field_inputs/progress_bar.log", "End unknown", False),
    ]:
        page = show(source)
        assert re.fullmatch(verdict, page.text("#verdict")), source
        assert bool(page.texts(".fine")) == is_green, source
        assert page.text("#ending").startswith("At the end, ")


def test_request_held_by_a_partial_wake_leads_to_the_release_and_the_resume(show):
    page = show(partial_wake)
    assert page.text("#verdict").endswith("Ends asleep") and not page.texts(".fine")
    page.click("#findings button", "'held'")
    details = page.text("#details")
    assert re.search(r"Id\s+held.*#1 ReleaseMem.*#3 ResumeMem.*tags\s+\['weights'\]", details, re.S)


def test_worst_stall_comes_first(show):
    page = show("open_faults/worst_stall_last.tswire")
    assert re.search(r"stood still for 45\.\d+ s", page.texts("#findings button")[0])


def test_wait_that_is_still_going_on_counts(show):
    page = show("open_faults/still_stalled.tswire")
    assert page.column("Longest gap") == ["20.0 ms", "7.82 s"]
    point_at_highest_dot(page)
    assert "longest gap 7.82 s" in page.text("#tip")
    # This one has no message after its request, so only the recording's end gives the wait.
    page = show("open_faults/never_received_10s.tswire")
    assert re.fullmatch(r"> \d+\.\d+ s", page.column("First token")[0])
    assert page.box(page.find("#lanes .solid.stall"))["width"] > LAPTOP[0] / 2


def test_text_from_the_wire_stays_text(show):
    page = show(markup)
    assert page.column("Id") == page.search(MARKUP) == [MARKUP]
    page.click("#findings button", "refusal")
    assert MARKUP in page.text("#details")
    page.click("td button")
    assert MARKUP in page.text("#details")
    assert page.run("return [document.images.length, document.scripts.length]") == [0, 2]


def test_vllm_is_shown_in_its_own_words(show):
    page = show("captures/vllm.pcap")
    assert page.text("#overview").startswith("vLLM")
    assert len(page.column("Id")) == 4
    page.click("td button")
    assert "EngineCoreRequest" in page.text("#details")


def test_every_shared_input_gives_a_page_whose_findings_all_open(show, shared, tab):
    kinds = (".pcap", ".jsonl", ".tswire", ".log", ".hex", ".txt")
    # The script is the same in both browsers, so each takes its share.
    folders = ["open_faults"] if tab.driver.name == "firefox" else ["captures", "field_inputs"]
    for path in (path for name in folders for path in (shared / name).iterdir()):
        if path.suffix in kinds:
            page = show(path)
            page.run("document.querySelectorAll('#findings button').forEach((b) => b.click())")
            assert not re.search(r"NaN s|undefined|Infinity|\bnull\b", page.text("main, aside")), (
                path
            )
            assert page.troubles() == [], path


def test_large_capture_says_what_it_left_out(show):
    page = show(fleet)
    assert re.search(r"holds [\d,]+ of the 3,500 requests", page.text("#omissions"))
    assert len([text for text in page.texts("#lanes text") if text.startswith("engine")]) == 4
    named = re.findall(r"'(\w{32})'", page.run("return findings.textContent"))
    assert named and set(page.search(" ".join(named))) == set(named)
    assert page.search("0123456789abcdef") == []
    assert "may have been left out" in page.text("#none-found")
    page.search("")
    page.click("td button")
    assert re.search(r"finished_reasons\[\d+\]\s+'length'", page.text("#details"))
    height = page.box(page.find("#lanes"))["height"]
    page.find("#expand").click()
    assert page.box(page.find("#lanes"))["height"] > 1.5 * height
    shown = len(page.texts("#findings button"))
    page.click("#more-findings")
    assert len(page.texts("#findings button")) > shown
