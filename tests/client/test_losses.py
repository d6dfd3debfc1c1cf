"""Faults that could lose or cross something in silence, against scripted engines."""

import contextlib
import socket
import subprocess
import sys

import msgpack
import pytest
import zmq

import ts_wire as w
from tests.support import ROOT
from tests.transport.support import (
    PATIENCE,
    Bare,
    Ranks,
    batch,
    eventually,
    job,
    load,
    loaded,
    simulate,
    tokens,
)
from ts_wire import transport as t
from ts_wire.client.session import agenda, delivery
from ts_wire.client.session import base as session

internal_only = pytest.mark.parametrize("link", ["internal"])
gateway_only = pytest.mark.parametrize("link", ["gateway"])
MIB = 1 << 20


@pytest.fixture(autouse=True)
def _impatience(monkeypatch):
    monkeypatch.setattr(session, "RETURN_SECONDS", 0.05)


def reconnect_output(client, ranks):
    ranks.outputs[0].close(linger=PATIENCE * 1000)
    ranks.outputs[0] = ranks.socket(zmq.PUSH, client.addresses.output)


@pytest.mark.parametrize(
    ("count", "missing", "words"), [(501, 498, "498 tokens missing"), (2, -1, "1 token repeated")]
)
def test_a_stream_that_does_not_add_up_fails(client, ranks, count, missing, words):
    hit, spared = (client.submit(job(rid=rid, devices=[0])) for rid in ("hit", "spared"))
    ranks.take(), ranks.take()
    ranks.say(batch(ranks, "hit", [1, 2], count=2), batch(ranks, "hit", [9], count=count))
    ranks.say(batch(ranks, "spared", [3], "stop", 1))
    assert next(hit).output_ids == [1, 2]
    with pytest.raises(t.LostTokensError, match=words) as caught:
        next(hit)
    assert caught.value.missing == missing
    assert tokens(spared) == [3]
    assert ranks.take() in (w.Abort(["hit"]), w.AbortReq(rid="hit"))


@gateway_only
@pytest.mark.parametrize("count", [1, 0], ids=["its last row is lost", "it has no counts"])
def test_a_broken_output_connection_leaves_no_stream_waiting(client, ranks, monkeypatch, count):
    monkeypatch.setattr(agenda, "SUSPECT_SECONDS", 0.01 if count else 1000)
    hit, elsewhere = (client.submit(job(rid=str(rank), devices=[rank])) for rank in (0, 1))
    ranks.take(0), ranks.take(1)
    ranks.say(batch(ranks, "0", [7], count=count))
    next(hit)
    reconnect_output(client, ranks)
    with pytest.raises(t.EngineDeadError, match="lost its connection"):
        next(hit)
    assert elsewhere.cancel()


@gateway_only
def test_a_broken_output_connection_that_lost_nothing_fails_nothing(client, ranks):
    stream = client.submit(job(rid="r", devices=[0]))
    ranks.take()
    ranks.say(batch(ranks, "r", [7], count=1))
    next(stream)
    reconnect_output(client, ranks)
    ranks.say(batch(ranks, "r", [8], "stop", 2))
    assert tokens(stream) == [8]


@internal_only
def test_a_scraper_on_the_input_port_gets_nothing(client, ranks):
    port = int(client.addresses.input.rpartition(":")[2])
    with socket.create_connection(("127.0.0.1", port), timeout=PATIENCE) as scraper:
        scraper.sendall(b"GET /metrics HTTP/1.1\r\nHost: trainer\r\n" + b"Accept: */*\r\n" * 20)
        seen = b""
        with contextlib.suppress(ConnectionResetError):
            while chunk := scraper.recv(4096):
                seen += chunk
                ranks.sync(client)
    ranks.sync(client)
    assert b"Req" not in seen
    assert [change.kind for change in client.changes] == ["joined"]


def test_a_stranger_that_outwaits_an_engines_arrival_is_no_death(client):
    ports = [
        int(each.rpartition(":")[2]) for each in (client.addresses.input, client.addresses.output)
    ]
    with contextlib.ExitStack() as stack:
        strangers = [stack.enter_context(socket.create_connection(("127.0.0.1", p))) for p in ports]
        ranks = stack.enter_context(contextlib.closing(Ranks(client.addresses)))
        ranks.sync(client)
        for stranger in strangers:
            stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
            with contextlib.suppress(ConnectionResetError):
                while stranger.recv(4096):
                    pass
        ranks.sync(client)
        assert {change.kind for change in client.changes} == {"joined"}


def cut_and_heal(client, ranks, request):
    """Loses every connection while the request is at the engine, and returns the new ones."""
    old = client.submit(request)
    ranks.take_broadcast()
    ranks.close()
    with pytest.raises(t.EngineDeadError):
        old.wait()
    healed = Ranks(client.addresses)
    client.wait_ready(PATIENCE)
    return contextlib.closing(healed)


def answer_query(ranks, *, is_paused=False):
    assert ranks.take() == w.IsSchedulerPausedReqInput()
    ranks.say(*[w.IsSchedulerPausedReqOutput(is_paused=is_paused)] * 2)


@internal_only
@pytest.mark.parametrize("is_answered", [True, False], ids=["same engine", "new engine"])
def test_an_old_reply_never_answers_a_new_call(client, ranks, is_answered):
    with cut_and_heal(client, ranks, load("OLD")) as healed:
        new = client.submit(load("NEW"))
        # As in the real scheduler, the first query overtakes the load.
        answer_query(healed)
        assert healed.take() == w.IsSchedulerPausedReqInput()
        healed.say(*[loaded("OLD")] * 2 if is_answered else [])
        healed.say(*[w.IsSchedulerPausedReqOutput(is_paused=False)] * 2)
        assert healed.take() == load("NEW")
        healed.say(loaded("NEW"), loaded("NEW"))
        assert new.wait().message == "NEW"


@pytest.mark.parametrize("is_answered", [True, False], ids=["last words", "silence"])
def test_a_replaced_engines_reply_never_answers_a_new_call(link, is_answered):
    with getattr(t.Client, link)() as client, contextlib.closing(Ranks(client.addresses, 1)) as old:
        first = client.submit(load("OLD"))
        old.take()
        old.inputs[0].close(linger=0)
        with pytest.raises(t.EngineDeadError):
            first.wait()
        with simulate(client.addresses):
            client.wait_ready(PATIENCE)
            new = client.submit(load("NEW"), timeout=PATIENCE)
            # The successor answers in order, so it would have got to the load by now.
            for _ in range(5):
                client.submit(w.FlushCacheReqInput()).wait()
            assert not new.done()
            if is_answered:
                old.say(loaded("OLD"))
            else:
                old.close()
            assert new.wait().message != "OLD"


def test_nor_does_it_where_all_ranks_share_a_connection():
    def flush(engine):
        call = client.submit(w.FlushCacheReqInput())
        assert engine.take() == w.FlushCacheReqInput()
        engine.say(*[w.FlushCacheReqOutput(success=True)] * 2)
        assert call.wait().success

    with t.Client.internal(engines=2) as client, contextlib.ExitStack() as stack:
        old = stack.enter_context(contextlib.closing(Ranks(client.addresses, 1)))
        flush(old)
        first = client.submit(load("OLD"))
        old.take()
        old.inputs[0].close(linger=0)
        with pytest.raises(t.EngineDeadError):
            first.wait()
        successor = stack.enter_context(contextlib.closing(Ranks(client.addresses, 1)))
        client.wait_ready(PATIENCE)
        new = client.submit(load("NEW"))
        answer_query(successor)
        flush(successor)
        flush(successor)
        old.say(loaded("OLD"), loaded("OLD"))
        assert successor.take() == load("NEW")
        old.close()
        with pytest.raises(t.EngineDeadError):
            new.wait()
        flush(successor)


@internal_only
def test_a_pause_that_may_still_be_draining_is_an_error(client, ranks):
    pause = w.PauseSchedulerReqInput(mode="wait")
    with cut_and_heal(client, ranks, pause) as healed:
        new = client.submit(pause)
        for _ in range(2):
            answer_query(healed, is_paused=True)
        with pytest.raises(t.EngineDeadError, match="cannot be known") as caught:
            new.wait()
        assert not caught.value.was_sent


def test_a_death_with_every_query_in_flight_shuts_nothing_for_good():
    queries = [w.IsSchedulerPausedReqInput(), w.IsSleepingReqInput(), w.GetInternalStateReq()]
    with t.Client.internal() as client:
        with contextlib.closing(Ranks(client.addresses, 1)) as doomed:
            handles = [client.submit(request) for request in (*queries, load("OLD"))]
            assert [doomed.take() for _ in handles]
        eventually(handles[-1].done)
        with simulate(client.addresses):
            client.wait_ready(PATIENCE)
            for request in load("NEW"), *queries:
                assert client.submit(request, timeout=PATIENCE).wait()


@internal_only
def test_a_second_engine_gets_nothing_and_no_call_succeeds(client, ranks):
    in_flight = client.submit(load("1"))
    ranks.take()
    with contextlib.closing(Ranks(client.addresses)) as second:
        for wait in in_flight.wait, lambda: client.submit(load("2")).wait():
            with pytest.raises(t.SurplusEngineError, match="2 engines are connected"):
                wait()
        with pytest.raises(t.SurplusEngineError):
            next(client.submit(job()))
        assert not second.inputs[0].poll(0)
    assert any("2 engines are connected" in str(problem) for problem in client.problems)
    client.wait_ready(PATIENCE)
    ranks.sync(client)


def test_a_cancelled_id_works_again_and_gets_none_of_its_old_rows(client, ranks):
    client.submit(job(rid="r", devices=[0])).cancel()
    again = client.submit(job(rid="r", devices=[0]))
    first, _, second = (ranks.take() for _ in range(3))
    assert second.sampling_params == first.sampling_params
    ranks.say(batch(ranks, first.rid, [1], "stop", 1), batch(ranks, second.rid, [2], "stop", 1))
    assert [(row.rid, row.output_ids) for row in again] == [("r", [2])]
    assert client.problems == []


def test_an_id_that_is_running_is_refused_at_once(client):
    with client.submit(job(rid="r")), pytest.raises(t.InvalidJobError, match="is running"):
        client.submit(job(rid="r"))


def test_limits_bound_what_is_received(link):
    with (
        getattr(t.Client, link)(limits=w.Limits(max_values=100)) as client,
        contextlib.closing(Ranks(client.addresses, 1, w.EngineCoreReadyResponse())) as ranks,
    ):
        stream = client.submit(job(range(1000), rid="r"))
        ranks.take()
        ranks.say(msgpack.packb([[{}] * 1000]), batch(ranks, "r", [1] * 1000, count=1000))
        with pytest.raises(t.BrokenReplyError) as caught:
            next(stream)
        assert isinstance(caught.value.__cause__, w.LimitError)
        assert len(client.problems) == 2


@pytest.mark.parametrize("has_engine", [True, False], ids=["frozen", "absent"])
def test_unsent_requests_are_bounded_in_bytes(monkeypatch, has_engine):
    monkeypatch.setattr(agenda, "MOST_UNSENT_BYTES", 4 * MIB)
    with t.Client.gateway() as client, contextlib.closing(Bare()) as bare:
        if has_engine:
            bare.context.rcvhwm = 1
            frozen = bare.socket(zmq.DEALER, client.addresses.input, b"\0\0")
            capabilities = w.WireCapabilities(request_types=["control"])
            frozen.send(w.EngineCoreReadyResponse(capabilities=capabilities).encode())
            client.wait_ready(PATIENCE)
        with pytest.raises(t.QueueFullError, match=r"stopped reading|wait to be sent"):
            for _ in range(100):
                if (handle := client.call("x", {"ballast": bytes(MIB)})).done():
                    handle.wait()
        assert not client.call("pause_generation").done()


def test_a_burst_longer_than_zmqs_queue_arrives_in_order(client, ranks):
    streams = [client.submit(job(rid=str(number), devices=[0])) for number in range(1500)]
    assert [ranks.take().rid for _ in streams] == [stream.rid for stream in streams]


@gateway_only
def test_unread_log_probabilities_count_as_bytes(client, ranks, monkeypatch):
    monkeypatch.setattr(delivery, "MOST_UNREAD_BYTES", 100_000)
    stream = client.submit(job(rid="r", devices=[0]))
    ranks.take()
    top = {"output_top_logprobs_val": [[-1.0] * 20], "output_top_logprobs_idx": [[5] * 20]}
    ranks.say(*[batch(ranks, "r", [1], **top)] * 100)
    assert ranks.take() == w.Abort(["r"])
    with pytest.raises(t.QueueFullError, match="tokens unread"):
        tokens(stream)


SHORT_OF_DESCRIPTORS = """
import resource
from ts_wire.transport import AddressError, Client

resource.setrlimit(resource.RLIMIT_NOFILE, (64, 256))
Client.gateway(engines=32).close()
print(resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 3 * 32)
try:
    Client.gateway(engines=100)
except AddressError as error:
    print(error)
"""


def test_too_few_descriptors_are_made_enough_or_named():
    command = [sys.executable, "-c", SHORT_OF_DESCRIPTORS]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE)
    assert result.stdout.startswith("True\ntoo many open files"), result.stderr
