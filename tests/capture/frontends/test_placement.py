"""A capture with several frontends, or with one frontend's requests on several hops."""

import dataclasses

import pytest

import ts_wire as w
from tests.capture.builders import analyse, batch, pcap_of, received, request, rules, sent
from tests.capture.builders import segments_of as segments
from tests.cli.running import run
from tests.support import CAPTURES
from ts_wire.capture.message import ConnectionChange
from ts_wire.capture.redaction.redactor import Redactor

FLUSH, FLUSHED = w.FlushCacheReqInput(), w.FlushCacheReqOutput(success=True)


def at(address, message):
    return dataclasses.replace(message, address=address, peer=f"peer of {address}")


def moved(name, start, shift):
    """A capture's segments on other ports, starting at another time."""
    found = segments(name)
    return [
        each._replace(
            time=each.time - found[0].time + start,
            source=(each.source + shift) % 65536,
            target=(each.target + shift) % 65536,
        )
        for each in found
    ]


def together(*captures):
    return pcap_of(sorted((each for capture in captures for each in capture), key=lambda s: s.time))


def outline(entries):
    told = (entry for entry in entries if entry.rids or entry.reply_to)
    return [(entry.tag, entry.rids, entry.latency and round(entry.latency, 4)) for entry in told]


@pytest.mark.parametrize(
    "names",
    [
        ("stock_engine.pcap", "stuck_weight_update.pcap"),
        ("stuck_weight_update.pcap", "stuck_weight_update.pcap"),
        ("stock_engine.pcap", "stock_engine.pcap"),
        ("gateway.pcap", "gateway.pcap"),
        ("vllm.pcap", "gateway.pcap"),
        ("vllm.pcap", "stock_engine.pcap"),
    ],
)
def test_each_frontend_is_judged_as_if_it_were_alone(names):
    captures = [moved(names[0], 100, 0), moved(names[1], 100.0003, 500)]
    entries, findings = analyse(together(*captures))
    alone = [analyse(pcap_of(each)) for each in captures]
    split = [outline(e for e in entries if e.frontend == number) for number in (1, 2)]
    expected = [outline(e for e in own if e.frontend) for own, _ in alone]
    assert split in (expected, expected[::-1])
    assert sorted(rules(findings)) == sorted(rule for _, own in alone for rule in rules(own))
    assert "several-frontends" in rules(findings, faults=False)


def test_a_finding_names_its_frontend_and_a_filter_picks_one():
    capture = together(moved("stock_engine.pcap", 9, 0), moved("stuck_weight_update.pcap", 99, 50))
    result = run("inspect", "--json", "--frontend", 2, stdin=capture)
    alone = run("inspect", "--json", CAPTURES / "stuck_weight_update.pcap")
    assert [each["_tag"] for each in result.objects] == [each["_tag"] for each in alone.objects]
    assert "frontend 2: UpdateWeightsFromDistributedReqInput: 1 of 2 replies" in result.err
    again = run("inspect", stdin=run("inspect", "--json", stdin=capture).out)
    assert again.out.count("fault: ") == result.err.count("fault: ")


def test_a_job_that_a_controller_forwards_is_one_request():
    messages = []
    for rid, hop in ("a", "h:2"), ("b", "h:3"), ("c", "h:2"):
        messages += [at("h:1", sent(request(rid))), at(hop, sent(request(rid, created_time=1.0)))]
        messages += [at("h:9", received(batch({rid: "length"})))]
    entries, findings = analyse(messages)
    assert ([entry.reply_to for entry in entries[2::3]], findings) == ([1, 4, 7], [])
    assert {entry.frontend for entry in entries} == {1}


def test_the_same_call_twice_on_one_connection_is_two_calls():
    messages = [at("h:1", sent(FLUSH))] * 2 + [at("h:2", sent(FLUSH))] * 2
    (finding,) = analyse([*messages, at("h:9", received(FLUSHED, 0))])[1]
    assert (finding.rule, finding.index) == ("missing-replies", 2)


def test_an_output_from_before_the_capture_does_not_tie_it_to_the_wrong_input():
    messages = [at("h:1", sent(request("a"), 0)), at("g:9", received(batch({"old": "length"})))]
    messages += [at("g:1", sent(request("b"), 0)), at("g:9", received(batch({"b": "length"})))]
    entries, findings = analyse([*messages, at("h:9", received(batch({"a": "length"})))])
    assert [entry.reply_to for entry in entries[3:]] == [3, 1]
    assert rules(findings) == ["unknown-request"]


def test_hops_that_are_seen_before_their_frontend_are_not_frontends():
    old = at("h:9", received(batch({"old": ""})))
    old.changes = [ConnectionChange("joined", None, "output", "h:9", old.peer)]
    messages = [at("h:2", sent(request("a"))), at("h:3", sent(request("b"))), old]
    messages += [at("h:9", received(batch({rid: "length"}))) for rid in "ba"]
    messages += [at(hop, sent(FLUSH)) for hop in ("h:1", "h:2", "h:3")]
    entries, findings = analyse([*messages, at("h:9", received(FLUSHED))])
    assert ({entry.frontend for entry in entries}, findings) == ({1}, [])


@pytest.mark.parametrize("addresses", [("ipc://in", None), (None, "ipc://out")])
def test_a_socket_without_an_address_is_no_second_frontend(addresses):
    ask, reply = at(addresses[0], sent(FLUSH, 0)), at(addresses[1], received(FLUSHED, 0))
    entries, findings = analyse([reply, ask, reply])
    assert (entries[2].reply_to, [each.index for each in findings]) == (2, [1])


def two_workers_of_a_gateway(first_answer, misses_a_call):
    """Both are sent calls with the same ids. Worker 0 does not answer the second."""

    def on(worker, end, message):
        return at(f"ipc:///run/worker{worker}-{end}.sock", message)

    def call(worker, call_id):
        return on(worker, "in", sent(w.ControlCall(call_id=call_id, method="flush_cache", args=[])))

    def reply(worker, call_id):
        return on(worker, "out", received(w.ControlReplySlim(call_id=call_id, success=True)))

    messages = [call(0, 1), call(1, 1), reply(first_answer, 1), reply(1 - first_answer, 1)]
    messages += [call(0, 2), call(1, 2), reply(1, 2), call(0, 3), call(1, 3)]
    return [*messages[misses_a_call:], reply(0, 3), reply(1, 3)]


@pytest.mark.parametrize("is_redacted", [False, True])
@pytest.mark.parametrize("misses_a_call", [False, True])
@pytest.mark.parametrize("first_answer", [0, 1])
def test_a_gateways_sockets_go_together_by_name(first_answer, misses_a_call, is_redacted):
    messages = two_workers_of_a_gateway(first_answer, misses_a_call)
    if is_redacted:
        messages = list(map(Redactor().message, messages))
    entries, _ = analyse(messages)
    zero, one, *_ = entries[-4:]
    assert [entry.reply_to for entry in entries[-2:]] == [zero.index, one.index]
    assert entries[-5].reply_to == entries[-6].index
