"""`inspect --requests`, `--rid` and `--tokenizer`, and the records behind them."""

import json

import pytest

import ts_wire as w
from tests.capture.builders import batch, received, request, sent
from tests.cli.running import run
from tests.observer.test_causes import KEEP, PAUSED, RESUME, RESUMED, load, loaded, row
from tests.support import CAPTURES, ROOT
from ts_wire.capture import CallRecord, Capture, RequestRecord, StateRecord, Timeline

STOCK, VLLM = CAPTURES / "stock_engine.pcap", CAPTURES / "vllm.pcap"
STALLED = "32efe267968140bfa2872283b6092f2e"


def records_of(messages, kind):
    records = []
    timeline = Timeline(observe=records.append)
    for message in messages:
        timeline.feed(message)
    assert timeline.unfinished() == timeline.unfinished()
    return [record for record in records + timeline.unfinished() if isinstance(record, kind)]


def test_a_line_for_each_request_then_percentiles():
    result = run("inspect", "--requests", "--json", STOCK)
    assert [each["tokens"] for each in result.objects] == [4, 60, 40, 3]
    line = result.objects[1]
    times = [line[key] for key in ("first_token", "usual_gap", "longest_gap", "paused", "duration")]
    assert times == pytest.approx([0.0073, 0.0027, 1.514, 1.509, 1.675], rel=0.03)
    assert (line["rid"], line["engine"], line["prompt_tokens"]) == (STALLED, 0, 4)
    assert [stall["since"] for stall in line["stalls"]] == [28]
    assert [each["weight_versions"] for each in result.objects[2:]] == [[None], ["2"]]
    assert json.loads(result.err.splitlines()[0])["percentiles"]["tokens"]["max"] == 60
    out = run("inspect", "--requests", STOCK).out
    assert "stalled for 1.51 s from 0.086: the engine was paused (keep), since #28" in out
    assert "p99" in out


def test_the_requests_of_vllm():
    lines = run("inspect", "--requests", "--json", VLLM).objects
    found = [(each["prompt_tokens"], each["tokens"], each["ending"]) for each in lines]
    assert found == [(5, 6, "length"), (21, 6, "length"), (4, 5, "cancelled"), (1, 3, "length")]


def test_a_request_across_a_weight_swap():
    messages = [sent(load("1"), 0, 0), received(loaded(), 0, 0), sent(request("a"), 0, 1)]
    messages += [row("a", time=1.5), sent(KEEP, 0, 2), received(PAUSED, 0, 2)]
    messages += [sent(load("2"), 0, 3), received(loaded(), 0, 6), sent(request("held"), 0, 7)]
    messages += [sent(RESUME, 0, 8), received(RESUMED, 0, 8), row("a", "length", time=8.5)]
    swapped, held = records_of(messages, RequestRecord)
    assert (swapped.weight_versions, swapped.paused, swapped.longest_gap) == (["1", "2"], 6, 7)
    assert (held.ending, held.paused, held.first_token) == ("unfinished", 1, None)
    states = [(each.state, each.start, each.end) for each in records_of(messages, StateRecord)]
    assert states == [("loading", 0, 0), ("loading", 3, 6), ("paused", 2, 8)]


def test_an_output_that_is_not_streamed_has_the_gap_of_each_token():
    rows = [batch({"a": ""}), batch({"a": "length"}, output_ids=[[7] * 50])]
    messages = [sent(request("a"), 0, 0), received(rows[0], 0, 0.5), received(rows[1], 0, 5.5)]
    (record,) = records_of(messages, RequestRecord)
    assert (record.usual_gap, record.longest_gap, record.stalls) == (0.1, 5, [])


def test_a_request_from_before_the_capture_claims_no_first_token():
    (record,) = records_of([row("a", time=1), row("a", "length", time=1.5)], RequestRecord)
    assert (record.is_whole, record.first_token, record.tokens) == (False, None, 2)


def test_each_engines_share_of_a_call_is_a_record():
    calls = records_of(Capture(CAPTURES / "stuck_weight_update.pcap"), CallRecord)
    found = [(each.index, each.engine, each.outcome) for each in calls if each.outcome != "ok"]
    assert found == [(13, 1, "refused"), (19, 1, "unanswered")]


@pytest.mark.parametrize(
    "given", [STALLED, "32efe267968140bfa...b6092f2e", "'32efe267968140bfa...b6092f2e'", "32efe*"]
)
def test_rid_shows_the_operations_that_overlap_the_request(given):
    lines = run("inspect", "--json", "--rid", given, STOCK).objects
    assert [each["_index"] for each in lines] == list(range(8, 75))
    assert "stalled for 1.51 s" in run("inspect", "--rid", given, STOCK).out


def test_rid_shows_the_pause_that_was_in_force_when_the_request_came():
    flush = [sent(w.FlushCacheReqInput(), 0), received(w.FlushCacheReqOutput(success=True), 0)]
    messages = [*flush, sent(KEEP, 0), received(PAUSED, 0), sent(KEEP, 1), sent(request("a"), 0)]
    messages += [sent(RESUME, 0), received(RESUMED, 0), row("a", "length"), *flush]
    lines = [
        {"socket": each.socket, "engine": each.engine, "frames": [f.hex() for f in each.frames]}
        for each in messages
    ]
    shown = run("inspect", "--json", "--rid", "a", stdin="\n".join(map(json.dumps, lines))).objects
    assert [each["_index"] for each in shown] == [3, 4, 6, 7, 8, 9]


@pytest.fixture
def tokenizer(tmp_path):
    pytest.importorskip("tokenizers")
    words = {"[UNK]": 0, "\x1b[2Jhello": 1, "world": 2, "again": 7}
    model = {"type": "WordLevel", "vocab": words, "unk_token": "[UNK]"}
    document = {"version": "1.0", "added_tokens": [], "model": model}
    (tmp_path / "tokenizer.json").write_text(json.dumps(document))
    return tmp_path


def test_a_tokenizer_gives_prompts_and_outputs_as_text(tokenizer):
    messages = [sent(request("a"), 0), received(batch({"a": "length"}, output_ids=[[7, -1]]))]
    lines = [{"socket": m.socket, "frames": [f.hex() for f in m.frames]} for m in messages]

    def inspect(*words):
        return run("inspect", "--tokenizer", *words, stdin="\n".join(map(json.dumps, lines)))

    (line,) = inspect(tokenizer, "--requests", "--json").objects
    assert (line["prompt"], line["output"]) == ("\x1b[2Jhello world", "again")
    assert inspect(tokenizer / "tokenizer.json", "--json").objects[1]["_texts"] == {"a": "again"}
    for out in inspect(tokenizer).out, inspect(tokenizer, "--requests").out:
        assert r"'\x1b[2Jhello world'" in out


def test_a_tokenizer_that_cannot_be_loaded_is_wrong_usage(tokenizer):
    status, out, err = run("inspect", "--tokenizer", ROOT / "README.md", STOCK)
    assert (status, out, "cannot load the tokenizer" in err) == (2, "", True)
    missing = run("inspect", "--tokenizer", "./nothing", STOCK).err
    assert missing == "ts-wire: cannot load the tokenizer 'nothing': no such file\n"


def test_a_short_pause_is_not_blamed_for_all_of_a_long_wait():
    messages = [sent(request("a"), 0, 0), sent(KEEP, 0, 1), received(PAUSED, 0, 1)]
    messages += [sent(RESUME, 0, 1.5), received(RESUMED, 0, 1.5), row("a", "length", time=9)]
    (record,) = records_of(messages, RequestRecord)
    assert record.stalls == [(1, 1.5, "the engine was paused (keep)", 2)]
