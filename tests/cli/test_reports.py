"""`inspect --html` and `--trace`, as far as that needs no browser."""

import json
import math
import re
import stat
from collections import Counter

import pytest

import ts_wire
from benchmarks.fleet import Fleet
from tests.capture.builders import batch, received, request, sent
from tests.cli.running import run
from tests.support import CAPTURES
from ts_wire.capture import RecordingWriter
from ts_wire.capture.display.page import contents, selection
from ts_wire.capture.display.page.series import Series

STOCK = CAPTURES / "stock_engine.pcap"


def recorded(folder, messages):
    with RecordingWriter(folder / "made-up.tswire") as writer:
        for message in messages:
            writer.write(message)
    return folder / "made-up.tswire"


def data_of(folder, *words, **options):
    assert run("inspect", "--html", folder / "page.html", *words, **options).status in (0, 1)
    text = (folder / "page.html").read_text("utf-8")
    return json.loads(re.search(r'type="application/json">(.*?)</script>', text)[1])


def events_of(folder, capture):
    assert run("inspect", "--trace", folder / "trace.json", capture).status in (0, 1)
    return json.loads((folder / "trace.json").read_text("utf-8"), parse_constant=pytest.fail)[
        "traceEvents"
    ]


def test_page_holds_the_stall_and_every_message_that_it_refers_to(tmp_path):
    data = data_of(tmp_path, stdin=STOCK.read_bytes())
    (stall,) = (stall for each in data["requests"] for stall in each["stalls"])
    assert (round(stall["end"] - stall["start"], 1), stall["since"]) == (1.5, 28)
    parts = ("findings", "requests", "calls", "states")
    keys = {key for part in parts for item in data[part] for key in item["messages"]}
    assert keys == data["messages"].keys()
    assert ["mode", "'keep'"] in data["messages"]["28"]["fields"]
    assert sum(tokens for _, tokens in data["tokens"]["buckets"]) == 4 + 60 + 40 + 3
    assert data["omissions"] == []


def test_findings_and_status_are_as_without_a_page(tmp_path):
    plain, paged = run("inspect", STOCK), run("inspect", "--html", tmp_path / "page.html", STOCK)
    assert paged.status == plain.status == 1
    assert paged.out.strip() == plain.out[plain.out.index("fault:") :].strip()
    assert stat.S_IMODE((tmp_path / "page.html").stat().st_mode) == 0o600


def test_slow_and_faulty_requests_are_kept_from_many(tmp_path, monkeypatch):
    monkeypatch.setitem(contents.ALLOWANCES, "requests", 10_000)
    monkeypatch.setitem(contents.ALLOWANCES, "messages", 10_000)
    messages, time = [], 0.0
    for number in range(300):
        rid = {100: "slow", 200: "faulty"}.get(number, f"r{number}")
        messages.append(sent(request(rid), 0, time))
        time += 0.9 if rid == "slow" else 0.01
        tokens = [5 if rid == "faulty" else 1]
        messages.append(received(batch({rid: "stop"}, completion_tokens=tokens), 0, time))
    data = data_of(tmp_path, recorded(tmp_path, messages))
    kept = {each["rid"]: each for each in data["requests"]}
    assert len(kept) < 30
    assert {*kept["slow"]["messages"], *kept["faulty"]["messages"]} <= data["messages"].keys()
    assert f"holds {len(kept)} of the 300 requests" in data["omissions"][0]
    assert sum(tokens for _, tokens in data["tokens"]["buckets"]) == 300


def test_selection_and_series_do_not_grow():
    chosen, series = selection.Shortlist(10, (3, lambda n: n % 1000)), Series(max, 8192)
    for number in range(1, 20_000):
        chosen.add(number, number)
        series.add(number, number)
    assert len(series.buckets) <= 8192
    assert (chosen.keys()[:3], len(chosen.keys())) == ([999, 1999, 2999], 13)
    assert chosen.keys([7])[:3] == [999, 7, 1999]
    assert max(series.thinned(4).buckets.values()) == 19_999


def test_page_keeps_what_findings_name_and_counts_what_it_kept(tmp_path, monkeypatch):
    monkeypatch.setitem(contents.ALLOWANCES, "requests", 20_000)
    monkeypatch.setitem(contents.ALLOWANCES, "calls", 1500)
    messages = []
    for number in range(200):
        # Each id is used twice. The one that the engine aborts is the quickest of all.
        rid, time, is_named = f"r{number % 100}", 5.0 * number, number == 150
        call = ts_wire.ControlCall(call_id=number, method="flush_cache", args=[])
        reply = ts_wire.ControlReplySlim(call_id=number, success=number != 170)
        ending = batch({rid: "abort" if is_named else "stop"})
        messages += [sent(request(rid), 0, time), received(ending, 0, time + 2 - 1.9 * is_named)]
        messages += [sent(call, 0, time + 3), received(reply, 0, time + 3.1)]
    data = data_of(tmp_path, recorded(tmp_path, messages))
    kept = {each["key"]: each["index"] for each in data["requests"] + data["calls"]}
    named = {each["rule"]: [kept[key] for key in each["named"]] for each in data["findings"]}
    assert (named["request-aborted"], named["refusal"]) == ([601], [683])
    stalled = sum(bool(each["stalls"]) for each in data["requests"])
    assert 0 < stalled < 199
    assert f"that findings name, {stalled} of the 199 stalled)" in data["omissions"][0]
    assert "200 calls (1 of the 1 that findings name, 1 of the 1 refused)" in data["omissions"][0]
    behind_dots = {key for _, _, key in data["first_token"]["buckets"]}
    assert behind_dots - kept.keys() == set(map(int, data["left_out_ids"])) != set()


@pytest.mark.parametrize("time", [1e308, -1e308, math.inf, math.nan])
@pytest.mark.parametrize("place", range(3))
def test_absurd_time_gives_valid_files(tmp_path, time, place):
    times = [-time, 2.0, 3.0]
    times[place] = time
    messages = [sent(request("a"), 0, times[0]), received(batch({"a": ""}), 0, times[1])]
    messages.append(received(batch({"a": "stop"}, completion_tokens=[2]), 0, times[2]))
    capture = recorded(tmp_path, messages)
    assert [each["tokens"] for each in data_of(tmp_path, capture)["requests"]] == [2]
    assert "request" in [span["name"] for span, _ in spans_of(events_of(tmp_path, capture))]


def test_capture_without_times_is_placed_by_its_messages(tmp_path):
    data = data_of(tmp_path, CAPTURES / "gateway.jsonl")
    assert not data["is_timed"]
    answered = [call for call in data["calls"] if call["reply_index"]]
    assert answered
    assert all((c["start"], c["end"]) == (c["index"], c["reply_index"]) for c in answered)


@pytest.mark.parametrize("flag", ["--html", "--trace"])
def test_failure_destroys_no_file(tmp_path, flag):
    capture, report = tmp_path / "capture.pcap", tmp_path / "report"
    capture.write_bytes(STOCK.read_bytes())
    report.write_text("earlier")
    assert "is the input" in run("inspect", flag, capture, capture).err
    assert run("inspect", flag, report, "no message").status == 2
    assert "cannot write" in run("inspect", flag, tmp_path / "absent/report", capture).err
    # The order of the two names is easily mistaken.
    assert run("inspect", flag, capture, report).status == 2
    assert (capture.read_bytes(), report.read_text()) == (STOCK.read_bytes(), "earlier")
    assert set(tmp_path.iterdir()) == {capture, report}


def test_page_that_is_named_after_its_capture_can_be_written_again(tmp_path):
    page = tmp_path / "stuck.pcap.html"
    assert [run("inspect", "--html", page, STOCK).status for _ in range(2)] == [1, 1]


def spans_of(events):
    """Pair the beginnings and ends as a viewer does, and return each beginning with its length."""
    stacks, spans = {}, []
    for event in sorted((e for e in events if e["ph"] in "be"), key=lambda event: event["ts"]):
        stack = stacks.setdefault((event["pid"], event["cat"], event["id2"]["local"]), [])
        if event["ph"] == "b":
            stack.append(event)
        else:
            assert stack[-1]["name"] == event["name"]
            spans.append((stack[-1], (event["ts"] - stack.pop()["ts"]) / 1e6))
    assert not any(stacks.values())
    return spans


def test_trace_has_spans_that_nest_and_every_message(tmp_path):
    events = events_of(tmp_path, STOCK)
    lengths = {span["name"]: round(length, 1) for span, length in spans_of(events) if length > 1}
    assert lengths == {"paused": 1.5, "stall": 1.5, "request": 1.7}
    assert "FlushCacheReqInput refused" in {event["name"] for event in events}
    indexes = [event["args"]["index"] for event in events if event["cat"] == "message"]
    assert indexes == list(range(1, 130))
    assert [event["args"]["index"] for event in events if event["cat"] == "fault"] == [32, 124]


def test_trace_has_every_request_of_each_engine(tmp_path):
    events = events_of(tmp_path, recorded(tmp_path, Fleet(40, engines=2, running=4)))
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    requests = Counter(names[s["pid"]] for s, _ in spans_of(events) if s["name"] == "request")
    assert requests.keys() == {"frontend 1, engine 0", "frontend 1, engine 1"}
    assert requests.total() == 40


@pytest.mark.parametrize(("name", "count"), [("vllm.pcap", 4), ("large_image.jsonl", 1)])
def test_other_dialect_and_no_times(tmp_path, name, count):
    spans = spans_of(events_of(tmp_path, CAPTURES / name))
    assert sum(span["name"] == "request" for span, _ in spans) == count
    assert len(data_of(tmp_path, CAPTURES / name)["requests"]) == count
