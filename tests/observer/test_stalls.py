"""Engines that hang, stay paused or die, and those that only look so."""

import dataclasses
import json

import pytest

import ts_wire as w
from tests.capture.builders import batch, received, request, rules, sent
from tests.cli.running import run
from tests.observer.test_causes import (
    FLUSH,
    FLUSHED,
    KEEP,
    PAUSED,
    RESUME,
    RESUMED,
    WAIT,
    internal_row,
    load,
    loaded,
    row,
)
from tests.support import DATA
from ts_wire.capture import Capture, Timeline
from ts_wire.capture.message import ConnectionChange

OUTAGES = DATA / "outages"


class Watch:
    """Plays messages to a timeline while its clock runs, as `record` does."""

    def __init__(self, **options):
        self.alerts, self.records, self.messages, self.now = [], [], [], 0
        self.timeline = Timeline(alert=self.alert, observe=self.records.append, **options)

    def alert(self, finding, is_cleared):
        kind = "cleared" if is_cleared else "fault" if finding.is_fault else "remark"
        self.alerts.append((self.now, kind, finding.rule, finding.engine))

    def until(self, time):
        while self.now + 0.5 <= time:
            self.now += 50 if time - self.now > 150 else 0.5
            self.timeline.advance(self.now)
        return self

    def at(self, time, *messages):
        self.until(time).now = time
        for message in messages:
            self.messages.append(dataclasses.replace(message, time=time))
            self.timeline.feed(self.messages[-1])
        return self

    @property
    def states(self):
        return [each.state for each in self.timeline.status().engines]

    def findings(self):
        """Return the final findings, which those of the recording must equal."""
        capture, later = Capture(b""), Timeline(patience=self.timeline._frontends._policy.patience)
        capture._coverage.end_time = self.now
        for message in self.messages:
            later.feed(message)
        assert later.findings(capture) == self.timeline.findings(capture)
        return later.findings(capture)


def job(rid, engine=0, **fields):
    return sent(request(rid, **{"stream": True} | fields), engine)


def abort(rid, engine=0):
    return sent(w.Abort([rid]), engine)


def snapshot(rank, running=0, pages=0):
    counts = dict.fromkeys(["sequence", "num_waiting_reqs", "num_used_pages", "max_total_pages"], 0)
    return received(
        w.LoadSnapshot(
            epoch="", dp_rank=rank, num_running_reqs=running, num_active_pages=pages,
            valid_for_ms=3000, **counts,
        )
    )  # fmt: skip


def on(message, address, peer, process=None, kind="joined"):
    change = ConnectionChange(kind, None, message.socket, address, peer, None, process)
    return dataclasses.replace(message, address=address, peer=peer, changes=[change])


@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("hung_callers_give_up.tswire", 1, "silent for 39.23 s, since #2; 3 callers gave up"),
        ("left_paused_callers_give_up.jsonl", 1, "paused (keep), since #4; 3 callers gave up"),
        ("left_paused.tswire", 1, "no output; the engine is paused, since #3"),
        ("paused_idle.tswire", 0, "at the end, engine 0 is paused"),
        ("handshake_stuck.tswire", 1, "READY of its handshake, and has been silent for 70.12 s"),
        ("never_received_10s.tswire", 0, "it has had no output for 9.37 s"),
        ("frozen_before_attach.tswire", 1, "engine 1 is stalled: it owes tokens for the 11"),
        ("one_rank_frozen.tswire", 1, "the engine at socket:83444 is stalled"),
        ("routed_around.tswire", 1, "engine 1 is stalled: it owes tokens for the 2 requests"),
        ("stopped_during_load.tswire", 0, "update_weights_from_disk has had no reply for 14.67 s"),
        ("still_stalled.tswire", 1, "engine 1 cannot be told: 1 request has had no output"),
        ("groups_crossed.jsonl", 1, "in group 'pp0' while engine 1 waits in group 'pp1'"),
        ("kv_reconnect_gap.pcap", 1, "a gap at sequence numbers 2 to 3"),
        ("huge_times.tswire", 1, "[bad-time]"),
    ],
)
def test_outages_from_the_field(name, status, words):
    result = run("inspect", OUTAGES / name)
    assert (result.status, words in result.out) == (status, True), result.out[-900:]
    assert "no faults found" not in result.out
    assert "ts-wire record" not in result.out


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("freeze_recovers.tswire", "engine 0 was stalled for 30.02 s, from #20 to #21"),
        ("worst_stall_last.tswire", "stood still for 45.00 s"),
        ("stale_cache_after_load.jsonl", "reuses 4 cached tokens from before the load #4"),
    ],
)
def test_what_has_passed_is_a_remark(name, words):
    result = run("inspect", OUTAGES / name)
    assert (result.status, words in result.out) == (0, True)
    assert result.out.endswith("no faults found; at the end, engine 0 is idle\n")


def test_a_recording_of_a_gateway_that_names_no_process_is_one_frontend():
    out = run("inspect", OUTAGES / "two_workers.tswire").out
    assert ("<- 1 " in out, "frontend" in out) == (True, False)


def test_the_patience_is_the_users():
    assert run("inspect", "--patience", 5, OUTAGES / "never_received_10s.tswire").status == 1
    assert run("inspect", "--patience", 40, OUTAGES / "hung_callers_give_up.tswire").status == 0
    for wrong in "0", "nan", "inf", "soon":
        with pytest.raises(SystemExit):
            run("inspect", "--patience", wrong, OUTAGES / "paused_idle.tswire")
    with pytest.raises(ValueError, match="positive"):
        Timeline(patience=0)


@pytest.mark.parametrize("view", [[], ["--requests"]])
def test_impossible_times_give_valid_json(view):
    out = run("inspect", "--json", *view, OUTAGES / "huge_times.tswire").out
    assert [json.loads(line, parse_constant=pytest.fail) for line in out.splitlines()]


@pytest.mark.parametrize(("timeout", "pause"), [(2, 0), (3, 1), (30, 0)])
def test_a_hang_is_named_in_time_however_soon_callers_give_up(timeout, pause):
    watch = Watch().at(0, job("ok", 1), row("ok", "stop", 1))
    for start in range(0, 40, timeout + pause):
        watch.at(start, job(f"r{start}")).at(start + timeout, abort(f"r{start}"))
    [(time, *alert)] = watch.alerts
    assert (10 <= time <= 11.5, alert) == (True, ["fault", "engine-stalled", 0])
    assert (watch.states, rules(watch.findings())) == (["stalled", "idle"], ["engine-stalled"])
    watch.at(70, job("new")).at(71, row("new", "stop")).until(72)
    assert [each[1] for each in watch.alerts] == ["fault", "cleared", "fault"]
    assert (watch.timeline.status().is_well, rules(watch.findings())) == (True, ["engine-stalled"])


def test_the_clock_stops_while_no_caller_waits():
    watch = Watch().at(0, job("a")).at(6, abort("a")).until(100)
    assert (watch.alerts, watch.states) == ([], ["unknown"])
    assert watch.at(100, job("b")).until(110).alerts == [(104, "fault", "engine-stalled", 0)]


def test_a_stall_that_passes_is_cleared_and_leaves_a_remark_and_a_record():
    watch = Watch(patience=2).at(0, job("a")).at(1, row("a")).at(6, row("a", "stop"))
    assert watch.alerts == [
        (3, "fault", "engine-stalled", 0),
        (6, "cleared", "engine-stalled", 0),
        (6, "remark", "stall", 0),
    ]
    stalled = watch.records[0]
    assert (stalled.state, stalled.start, stalled.end, stalled.last_index) == ("stalled", 1, 6, 3)
    assert [each.seconds for each in watch.findings()] == [5]


def test_idle_slow_and_hanging_up_are_no_faults():
    watch = Watch().at(0, job("a"))
    for time in range(9, 100, 9):
        watch.at(time, row("a"), job(f"r{time}")).at(time + 3, abort(f"r{time}"))
    watch.at(105, abort("a")).at(500, job("b")).at(509, row("b", "stop")).until(600)
    assert (watch.alerts, watch.findings(), watch.states) == ([], [], ["idle"])


def test_a_request_that_does_not_stream_is_given_the_time_of_its_steps():
    watch = Watch().at(0, job("a", stream=False)).at(0.5, row("a")).until(35)
    assert watch.alerts == []
    assert watch.until(36).alerts == [(35.5, "fault", "engine-stalled", 0)]
    watch = Watch().at(0, job("a", stream=False)).at(0.5, row("a")).at(5, job("b")).until(16)
    assert watch.alerts == [(15, "fault", "engine-stalled", 0)]


def test_a_long_queue_and_a_long_drain_are_no_faults_but_a_request_left_behind_is():
    watch = Watch().at(0, job("a"), job("queued")).at(1, sent(WAIT, 0), job("held"))
    for time in range(2, 100, 4):
        watch.at(time, row("a"))
    assert (watch.alerts, watch.states) == ([], ["working"])
    watch = Watch().at(0, job("left"), job("a"))
    for time in range(2, 70, 4):
        watch.at(time, row("a"))
    assert watch.alerts == [(60, "fault", "unfinished-request", None)]


def test_a_pause_that_nobody_ends():
    watch = Watch().at(0, sent(KEEP, 0), received(PAUSED, 0)).until(50)
    assert (watch.alerts, watch.states) == ([(10, "remark", "left-paused", 0)], ["paused"])
    watch.alerts.clear()
    query = sent(w.IsSchedulerPausedReqInput(), 0)
    watch.at(50, job("secret"))
    watch.at(55, query, received(w.IsSchedulerPausedReqOutput(is_paused=True), 0)).until(61)
    health = watch.timeline.status()
    assert watch.alerts == [(60, "cleared", "left-paused", 0), (60, "fault", "engine-stalled", 0)]
    assert ("paused (keep), since #1" in health.text, "secret" in str(health)) == (True, False)
    watch.at(70, sent(RESUME, 0), received(RESUMED, 0)).at(71, row("secret", "stop"))
    assert [each[1] for each in watch.alerts[2:]] == ["remark", "cleared"]
    assert rules(watch.findings()) == []


def test_a_load_explains_silence_also_of_a_paused_neighbour_but_only_for_its_time():
    watch = Watch().at(0, job("a"), job("b", 1), sent(KEEP, 0), sent(KEEP, 1))
    watch.at(0, received(PAUSED, 0), received(PAUSED, 1), sent(load("2"), 0)).at(100, abort("a"))
    watch.at(300, received(loaded(), 0), sent(load("2"), 1)).until(2100)
    assert (watch.alerts, watch.states) == ([], ["paused"] * 2)
    assert watch.until(2111).states == ["paused", "stalled"]


def test_a_load_does_not_excuse_another_engine_or_a_call_before_it():
    watch = Watch().at(0, sent(load("2"), 0), job("b", 1)).until(11)
    assert watch.alerts == [(10, "fault", "engine-stalled", 1)]
    assert Watch().at(0, sent(FLUSH, 0), sent(load("2"), 0)).until(11).states == ["stalled"]
    release = sent(w.ReleaseMemoryOccupationReqInput(), 0)
    assert Watch().at(0, job("a"), row("a"), release).until(11).states == ["stalled"]


def test_the_rank_that_does_not_answer_a_broadcast():
    watch = Watch(engines=2).at(0, sent(FLUSH), received(FLUSHED, 0)).at(15, received(FLUSHED, 1))
    assert [each[1:] for each in watch.alerts] == [
        ("fault", "engine-stalled", 1),
        ("cleared", "engine-stalled", 1),
        ("remark", "stall", 1),
    ]


def test_a_lost_reply_of_a_working_engine_is_no_stall():
    watch = Watch().at(0, sent(FLUSH, 0), job("a"))
    for time in range(2, 20, 4):
        watch.at(time, row("a"))
    watch.at(20, row("a", "stop")).until(70)
    assert watch.alerts == [(60, "fault", "missing-replies", None)]


def test_a_rank_whose_load_reports_stop_or_stand_still():
    watch = Watch()
    for time in range(40):
        watch.at(time, *[snapshot(0)] * (time < 5 or time > 20), snapshot(1, 2, min(time, 25)))
    assert watch.alerts == [
        (14, "fault", "engine-stalled", 0),
        (21, "cleared", "engine-stalled", 0),
        (21, "remark", "stall", 0),
        (35, "fault", "engine-stalled", 1),
    ]


def test_callers_that_give_up_before_any_rank_answers_count_for_the_one_that_stopped():
    watch = Watch()
    for time in range(30):
        watch.at(time, *[snapshot(1)] * (time < 5 or time > 20), snapshot(0))
        watch.at(time, *{6: [job("a", None)], 11: [sent(w.AbortReq(rid="a"))]}.get(time, []))
    (finding,) = watch.findings()
    assert (finding.rule, finding.engine, finding.seconds) == ("engine-stalled", 1, 17)


def test_a_rank_that_waits_for_a_stopped_one_names_it():
    assert (
        "may be waiting for engine 0" in run("inspect", OUTAGES / "frozen_before_attach.tswire").out
    )


def test_on_the_internal_link_a_request_that_others_overtake_is_with_the_silent_rank():
    watch = Watch().at(0, sent(FLUSH), received(FLUSHED, 0), received(FLUSHED, 1))
    watch.at(1, job("lost", None), job("a", None))
    for time in range(2, 14):
        watch.at(time, received(internal_row("a"), 0))
    assert watch.alerts == [(11, "fault", "engine-stalled", 1)]


def test_an_engine_that_is_busy_with_older_requests_is_not_stalled_on_its_input():
    watch = Watch().at(0, on(dataclasses.replace(job("new"), engine=None), "in", "p"))
    for time in range(1, 30, 2):
        watch.at(time, on(row("old"), "out", "q"))
    assert watch.alerts == []


def test_a_gap_may_hide_the_outputs():
    watch = Watch().at(0, job("a"), row("a"))
    watch.timeline.advance(5, [ConnectionChange("gap", 5)])
    assert watch.until(50).alerts == []


def closed(time, engine=0):
    return [ConnectionChange("closed", time, each, None, None, engine) for each in SOCKETS]


SOCKETS = "input", "output"


def test_an_idle_engine_that_dies_is_a_fault_once_its_frontend_lives_on():
    watch = Watch().at(0, job("a"), row("a", "stop"), job("b", 1), row("b", "stop", 1)).until(2)
    watch.timeline.advance(2, closed(2))
    assert (watch.states, watch.timeline.findings()) == (["gone", "idle"], [])
    assert watch.until(9).alerts == [(7, "fault", "engine-gone", 0)]
    comeback = dataclasses.replace(job("c"), changes=closed(2))
    watch.at(20, comeback, row("c", "stop")).until(21)
    assert [each[1] for each in watch.alerts] == ["fault", "cleared", "fault"]
    assert (watch.states, rules(watch.timeline.findings())) == (["idle"] * 2, ["engine-gone"])


def test_a_dead_ranks_last_report_is_no_comeback_but_its_successors_is():
    watch = Watch().at(0, snapshot(0), snapshot(1))
    watch.timeline.advance(0.2, closed(0.2, 1))
    assert watch.at(0.4, snapshot(1)).states == ["idle", "gone"]
    assert watch.at(3, snapshot(1)).states == ["idle", "idle"]


def test_an_engine_that_dies_with_a_request_is_a_fault_at_once():
    watch = Watch().at(0, job("a"), row("a"))
    watch.timeline.advance(0.5, closed(0.5))
    assert watch.alerts == [(0, "fault", "engine-gone", 0)]


def test_a_call_is_late_once_a_later_one_has_its_answer():
    watch = Watch(engines=2).at(0, sent(FLUSH), received(FLUSHED, 0), sent(RESUME))
    assert watch.at(1, received(RESUMED, 0)).until(2).alerts == []
    assert watch.at(3, received(RESUMED, 1)).until(30).alerts == [
        (3.5, "fault", "missing-replies", None)
    ]


def test_an_engine_that_dies_before_any_message():
    watch = Watch()
    watch.timeline.advance(1, [ConnectionChange("closed", 1, "output", "out", "p", None, 7)])
    assert (watch.until(8).states, rules(watch.timeline.findings())) == (["gone"], ["engine-gone"])


def worker(name, process, message):
    address = f"{name}-{message.socket}"
    return on(message, address, f"peer of {address}", process)


@pytest.mark.parametrize(
    ("processes", "expected"), [((7, 7), [(1, 0), (1, 1)]), ((7, 8), [(1, 0), (2, 0)])]
)
def test_the_workers_of_one_process_are_one_frontends_engines(processes, expected):
    watch = Watch()
    for name, process in zip("ab", processes, strict=True):
        watch.at(0, worker(name, process, job(name)), worker(name, process, row(name)))
    watch.at(9, worker("a", processes[0], row("a", "stop"))).until(11)
    engines = watch.timeline.status().engines
    assert [(each.frontend, each.engine) for each in engines] == expected
    assert [(e.state, e.tokens, e.running) for e in engines] == [("idle", 2, 0), ("stalled", 1, 1)]


def test_a_load_through_one_api_server_explains_the_silence_at_another():
    watch = Watch().at(0, worker("a", 7, sent(load("2"), 0)), worker("b", 8, job("b"))).until(60)
    assert watch.alerts == []


def via(name, process, message):
    placed = on(message, f"{name}-{message.socket}", f"{name} of process 9 (core)", process)
    return dataclasses.replace(placed, changes=[placed.changes[0]._replace(engine=0)])


def test_one_api_server_may_pause_an_engine_and_another_resume_it():
    watch = Watch().at(0, via("a", 7, sent(KEEP, 0)), via("a", 7, received(PAUSED, 0)))
    assert watch.at(1, via("b", 8, job("b"))).until(9).states == ["paused"]
    watch.at(9, via("b", 8, sent(RESUME, 0)), via("b", 8, received(RESUMED, 0)))
    watch.at(18, via("b", 8, row("b", "stop"))).until(40)
    assert (watch.alerts, watch.states) == ([], ["idle"])


def test_an_engine_that_works_for_another_api_server_is_not_silent():
    watch = Watch().at(0, via("a", 7, job("a")), via("b", 8, job("queued")))
    for time in range(1, 30, 2):
        watch.at(time, via("a", 7, row("a")))
    assert watch.until(38).alerts == []
    assert (watch.until(40).states, len(watch.alerts)) == (["stalled"], 1)
    assert watch.timeline.status().engines[0].running == 2
    assert watch.at(41, via("b", 8, row("queued"))).until(42).states == ["working"]


def test_a_refusal_is_told_once_and_at_once():
    refused = received(w.FlushCacheReqOutput(success=False), 0)
    watch = Watch().at(0, sent(FLUSH, 0), refused)
    for time in range(1, 9):
        watch.at(time, sent(FLUSH, 0), received(FLUSHED, 0))
    assert watch.alerts == [(0.5, "fault", "refusal", None)]


def test_a_refusal_on_several_engines_counts_all_their_requests():
    watch, refusal = Watch(), w.FlushCacheReqOutput(success=False)
    watch.at(0, job("a"), job("b"), job("c", 1), sent(FLUSH, 0), sent(FLUSH, 1))
    watch.at(0, received(refusal, 0), received(refusal, 1))
    assert "3 requests are running" in watch.findings()[0].text


def test_a_wait_that_is_still_going_on_counts():
    watch = Watch().at(0, job("a"), job("b")).at(1, row("a")).at(2, row("a")).until(7)
    assert [each.longest_gap for each in watch.timeline.unfinished()] == [5, 7]


def test_a_hit_is_stale_only_if_nothing_since_the_load_can_have_filled_the_cache():
    def rules_after(*messages):
        unflushed = dataclasses.replace(load("2"), flush_cache=False)
        hit = received(batch({"b": "length"}, cached_tokens=[1]), 0)
        watch = Watch().at(0, sent(unflushed, 0), received(loaded(), 0), *messages, job("b"), hit)
        return [each.rule for each in watch.findings()]

    assert rules_after() == rules_after(job("a", input_ids=[9]), row("a", "stop"))
    assert rules_after() == ["stale-cache"]
    assert rules_after(job("a"), row("a", "stop")) == []
    assert rules_after(sent(FLUSH, 0), received(FLUSHED, 0)) == []
