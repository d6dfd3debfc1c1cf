"""The observer's small parts, each by itself."""

from dataclasses import replace

import pytest

import ts_wire as w
from tests.capture.builders import request
from ts_wire.observer import meanings, weights
from ts_wire.observer.alerts import Alerts
from ts_wire.observer.findings import Finding, Findings
from ts_wire.observer.latencies import Latencies
from ts_wire.observer.status import EngineCondition, health_of


def test_latencies_are_thinned_evenly_and_keep_their_longest():
    latencies = Latencies(most=9)
    for number in range(9):
        latencies.add(number)
    assert [latencies.quantile(share) for share in (0, 0.0625, 0.5, 1)] == [0, 0.5, 4, 8]
    for number in range(9, 15):
        latencies.add(number)
    assert [latencies.quantile(share) for share in (0, 0.25, 1)] == [0, 3, 12]
    assert (latencies.count, latencies.longest) == (15, 14)


def test_the_longest_findings_are_kept_and_of_equal_ones_the_first():
    findings = Findings(most=2)
    for index, seconds in enumerate([1, 1, 1, 2, 0], 1):
        findings.add(Finding("stall", "", False, index, seconds=seconds))
    findings.count_more("stall", False, 1000)
    findings.fault("late", "text", 9)
    listed = [(each.rule, each.index, each.count, each.text) for each in findings.listed()]
    assert listed == [
        ("late", 9, 1, "text"),
        ("stall", 1, 1, ""),
        ("stall", 4, 1, ""),
        ("stall", None, 1003, "and 1,003 more of this kind"),
    ]


def test_an_excuse_makes_remarks_of_faults_also_of_those_that_were_cut():
    faults, findings = Findings(most=1), Findings()
    faults.fault("rule", "one", 1), faults.fault("rule", "two", 2), faults.remark("other", "x", 3)
    findings.absorb(faults, "why", "who: ", frontend=2)
    assert [(str(each), each.frontend) for each in findings.listed()] == [
        ("remark: #1 who: one; why [rule]", 2),
        ("remark: #3 who: x; why [other]", 2),
        ("remark: and 1 more of this kind [rule]", None),
    ]


def test_a_standing_fault_is_told_once_and_cleared_as_the_same_object():
    told = []
    alerts = Alerts(lambda finding, is_cleared: told.append((finding.text, is_cleared)))
    stall = Finding("engine-stalled", "10 s", True, 1)
    other = replace(stall, text="other", engine=1)
    alerts.review([stall, Finding("under-way", "", False), replace(other, count=2)])
    alerts.review([replace(stall, text="11 s"), other])
    alerts.settle(replace(stall, rule="stall", text="passed"))
    alerts.settle(other)
    alerts.review([])
    assert told == [("10 s", False), ("other", False), ("10 s", True), ("passed", False)]


def condition(state, engine=0, frontend=1, reason=""):
    return EngineCondition(frontend, engine, f"engine {engine}", state, reason, 0, 0, None, 0)


@pytest.mark.parametrize(
    ("engines", "state", "text"),
    [
        ([], "unknown", "no engine was heard, so its state cannot be told"),
        ([condition("idle"), condition("working", 1)], "working", "engine 1 is working"),
        (
            [condition("paused"), condition("gone", frontend=2, reason="why")],
            "gone",
            "engine 0 of frontend 2 is gone: why",
        ),
    ],
)
def test_the_worst_engine_speaks_for_all(engines, state, text):
    assert health_of(engines) == (state, text, state == "working", engines)


@pytest.mark.parametrize(
    ("may_be_stale", "last"), [(False, "; engine 3 on version '0'"), (True, "")]
)
def test_engines_that_name_different_versions(may_be_stale, last):
    claims = [
        weights.Load(index, 1.0, version)
        for index, version in zip((5, 5, 5, 4), "1210", strict=True)
    ]
    findings = Findings()
    assert weights.compare_claims(findings, dict(enumerate(claims)), may_be_stale)
    assert not weights.compare_claims(findings, {0: claims[0], 2: claims[2]}, may_be_stale)
    told = f"engines 0, 2 on version '1'; engine 1 on version '2'{last}"
    assert list(map(str, findings.listed())) == [
        f"fault: #5 the ranks report different weights: {told} [different-weights]"
    ]


def test_the_ids_and_tokens_that_a_meaning_holds():
    batch = meanings.plain_batch(["a", "b"], [[1], [2, 3]], ["", "stop"], cached_tokens=[1, 0])
    assert batch.rows() == [
        w.OutputRow("a", [1], "", 0, 0, 1, [], []),
        w.OutputRow("b", [2, 3], "stop", 0, 0, 0, [], []),
    ]
    given = meanings.Jobs([request("a")]), meanings.Rows(batch), meanings.Cancellation(["c"]), None
    assert list(map(meanings.rids_of, given)) == [["a"], ["a", "b"], ["c"], []]
    tokens = [[("a", [1, 2])], [("a", [1]), ("b", [2, 3])], [], []]
    assert list(map(meanings.tokens_of, given)) == tokens
    reasons = None, "stop", {"type": "abort"}, {"type": ""}, 3
    assert list(map(meanings.reason_name, reasons)) == ["", "stop", "abort", "''", "3"]
