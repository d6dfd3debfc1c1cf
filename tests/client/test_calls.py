"""What goes wrong with control calls in the field, against scripted ranks on both links."""

import asyncio
import contextlib
import socket
from dataclasses import dataclass, replace

import msgpack
import pytest

import ts_wire as w
from tests.transport.support import (
    PATIENCE,
    REGISTRATION,
    Command,
    Ranks,
    eventually,
    job,
    link_flags,
    load,
    loaded,
    simulate,
)
from ts_wire import transport as t
from ts_wire.protocol.handshake import declared

gateway_only = pytest.mark.parametrize("link", ["gateway"])


def test_the_result_covers_every_engine(client, ranks):
    handle = client.submit(load("1"))
    assert ranks.take_broadcast() == load("1")
    ranks.say(loaded("ok"), loaded("ok"))
    assert handle.wait() == t.CallResult(True, "ok", [loaded("ok"), loaded("ok")])
    with pytest.raises(t.MisuseError, match="waited for already"):
        handle.wait()
    assert not handle.cancel()


@pytest.mark.parametrize("order", [1, -1])
def test_one_refusal_fails_the_call(client, ranks, order):
    handle = client.submit(load("1"))
    ranks.take_broadcast()
    ranks.say(*[loaded("done"), loaded("out of memory", False)][::order])
    result = handle.wait()
    assert (bool(result), result.success, result.message) == (False, False, "out of memory | done")


@pytest.mark.parametrize("early", [0, 1])
@pytest.mark.parametrize("error", [t.CallTimeoutError, t.CallCancelledError])
def test_a_late_reply_never_reaches_the_next_call(client, ranks, error, early):
    first = client.submit(load("A"), timeout=0.02 if error is t.CallTimeoutError else None)
    ranks.take_broadcast()
    ranks.say(*[loaded("A")] * early)
    if error is t.CallCancelledError:
        assert first.cancel()
    with pytest.raises(error) as caught:
        first.wait()
    assert caught.value.was_sent
    second = client.submit(load("B"))
    ranks.sync(client)
    ranks.say(*[loaded("A")] * (2 - early))
    assert ranks.take_broadcast() == load("B")
    ranks.say(loaded("B"), loaded("B"))
    assert second.wait().replies == [loaded("B"), loaded("B")]
    assert "a late UpdateWeightFromDiskReqOutput" in str(client.problems[-1])


def test_calls_of_a_type_go_in_order_and_a_cancelled_one_strands_nobody(client, ranks):
    a, gone, b = (client.submit(load(name)) for name in ("A", "gone", "B"))
    gone.cancel()
    assert ranks.take_broadcast() == load("A")
    ranks.say(loaded("A"), loaded("A"))
    assert a.wait().message == "A"
    again = client.submit(load("A again"))
    for name, handle in ("B", b), ("A again", again):
        assert ranks.take_broadcast() == load(name)
        ranks.say(loaded(name), loaded(name))
        assert handle.wait().message == name
    with pytest.raises(t.CallCancelledError) as caught:
        gone.wait()
    assert not caught.value.was_sent


def test_a_reply_that_never_comes_and_the_reset_after_it(client, ranks):
    handle = client.submit(load("A"), timeout=0.5)
    ranks.take_broadcast()
    ranks.say(loaded("A"))
    with pytest.raises(t.CallTimeoutError) as caught:
        handle.wait()
    count = f"{len(caught.value.replies)} of 2 replies"
    for part in load("A").tag(), count, client.addresses.input, client.addresses.output:
        assert part in str(caught.value)
    ranks.sync(client)
    with pytest.raises(t.CallTimeoutError, match=r"not sent.*owed 1 reply.*reset\(\)"):
        client.submit(load("B"), timeout=0.01).wait()
    queued = client.submit(load("C"))
    assert client.reset(w.FlushCacheReqInput) == 0
    assert client.reset(w.UpdateWeightFromDiskReqInput) == 1
    assert ranks.take_broadcast() == load("C")
    assert client.reset() == 0
    ranks.say(loaded("C"), loaded("C"))
    assert queued.wait().message == "C"


def test_a_call_that_timed_out_unsent_is_never_sent(client):
    with pytest.raises(t.CallTimeoutError, match="0 of 2 replies; not sent"):
        client.submit(load("A"), timeout=0.01).wait()
    held = client.submit(load("B"))
    with simulate(client.addresses, ranks=2) as engines:
        assert held.wait().message == "loaded version B"
        assert [request for _, request in engines.received] == [load("B")] * 2


def test_connecting_sends_no_probe(client, ranks):
    ranks.sync(client)
    assert client.problems == []


def test_stray_outputs_are_reported_and_the_client_lives(client, ranks, caplog):
    strays = [loaded("surplus"), w.HealthCheckOutput(), b"\xc1", b"", msgpack.packb(["Nope", 1])]
    ranks.say(*strays)
    ranks.sync(client)
    assert len(client.problems) == len(caplog.records) == len(strays)
    handle = client.submit(load("A"))
    ranks.take_broadcast()
    ranks.say(loaded("A"), loaded("A"))
    assert handle.wait().message == "A"


@pytest.mark.parametrize(
    "broken", [loaded("cut").encode()[:-3], msgpack.packb([loaded("").tag(), None, None, 1, ""])]
)
def test_a_broken_reply_fails_its_call_and_counts(client, ranks, broken):
    first, second = client.submit(load("A")), client.submit(load("B"))
    ranks.take_broadcast()
    ranks.say(broken)
    with pytest.raises(t.BrokenReplyError, match="UpdateWeightFromDiskReqOutput") as caught:
        first.wait()
    assert isinstance(caught.value.__cause__, w.DecodeError)
    ranks.say(loaded("A"))
    ranks.take_broadcast()
    ranks.say(loaded("B"), loaded("B"))
    assert second.wait().message == "B"


def test_a_killed_process_fails_calls_and_streams_and_can_be_replaced(client):
    flags = [*link_flags(client.addresses), "--ranks", 2, "--step-seconds", 1000]
    with Command("engine", *flags, "--drop", "update_weights_from_disk") as process:
        client.wait_ready(PATIENCE)
        pending = [client.submit(load("sent")), client.submit(load("queued"))]
        stream = client.submit(job())
        assert client.submit(w.FlushCacheReqInput()).wait()
        process.kill()
        for wait in pending[0].wait, pending[1].wait, lambda: list(stream):
            with pytest.raises(t.EngineDeadError, match="exited or lost its connection"):
                wait()
    with simulate(client.addresses, ranks=2):
        client.wait_ready(PATIENCE)
        assert client.submit(load("new"), timeout=PATIENCE).wait().message == "loaded version new"


def test_what_an_engine_said_before_exiting_counts(client, ranks):
    handle = client.submit(load("A"))
    ranks.take_broadcast()
    ranks.say(loaded("A"), loaded("A"))
    ranks.close()
    assert handle.wait().success


@gateway_only
def test_the_exit_sentinel_alone_fails_what_is_pending(client, ranks):
    handle, stream = client.submit(load("A")), client.submit(job())
    ranks.say(b"ENGINE_CORE_DEAD")
    for wait in handle.wait, lambda: list(stream):
        with pytest.raises(t.EngineDeadError):
            wait()


@gateway_only
def test_one_death_spares_the_other_engine(client, engines):
    engines.delay("flush_cache", float("inf"), rank=0)
    spared, doomed = (client.submit(job(devices=[rank])) for rank in (0, 1))
    call = client.call("flush_cache", engines=[0])
    engines.die(rank=1, announce=True)
    with pytest.raises(t.EngineDeadError, match="engine 1 exited"):
        list(doomed)
    engines.wait_until(lambda: (0, w.FlushCacheReqInput()) in engines.received)
    engines.send_delayed()
    assert call.wait().success
    assert spared.cancel()
    assert list(client.registrations) == [0]
    with pytest.raises(t.EngineDeadError, match="engine 1 exited") as caught:
        client.submit(w.FlushCacheReqInput()).wait()
    assert not caught.value.was_sent


@pytest.mark.parametrize("words", [b"", b"GET / HTTP/1.1\r\n\r\n"])
def test_a_health_check_on_the_port_is_no_death(client, ranks, words):
    handle = client.submit(load("A"))
    ranks.take_broadcast()
    for address in client.addresses.input, client.addresses.output:
        with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))) as visitor:
            visitor.sendall(words)
            with contextlib.suppress(ConnectionResetError):
                visitor.recv(1)
    with pytest.raises(t.CallTimeoutError):
        client.submit(load("queued"), timeout=0.15).wait()
    ranks.say(loaded("A"), loaded("A"))
    assert handle.wait().success


def test_a_tensor_may_be_overwritten_after_submitting(client):
    pixels = bytearray(b"\x07" * 100_000)
    tensor = w.TensorHandle(dtype="uint8", shape=(len(pixels),), data=pixels)
    item = w.MultimodalDataItem(modality=w.Modality.IMAGE, feature=tensor)
    state = {"multimodal_inputs": w.MultimodalInputs(mm_items=[item])}
    builder = t.InferenceJobBuilder([1]).with_devices(0).with_state(w.SamplingParams(), **state)
    with client.submit(builder.build()):
        pixels[:] = bytes(len(pixels))
        with contextlib.closing(Ranks(client.addresses)) as ranks:
            assert (
                bytes(ranks.take().multimodal_inputs.mm_items[0].feature.data) == b"\x07" * 100_000
            )


@gateway_only
def test_an_engine_without_control_is_refused_at_once(client):
    early = client.submit(load("A"))
    with contextlib.closing(Ranks(client.addresses, registration=REGISTRATION)):
        for attempt in early.wait, lambda: client.submit(load("B")), lambda: client.call("x"):
            with pytest.raises(t.UnsupportedError, match=r"did not declare .*'control'"):
                attempt()


@gateway_only
def test_other_layouts_give_a_warning(client):
    layouts = {"ControlReplySlim": ["call_id", "message", "success", "engine_index"]}
    registration = replace(declared(REGISTRATION), positional_layouts=layouts)
    with (
        contextlib.closing(Ranks(client.addresses, registration=registration)),
        pytest.warns(t.LayoutWarning, match=r"differs.*ControlReplySlim"),
    ):
        client.wait_ready(PATIENCE)


@gateway_only
def test_calls_by_name_are_matched_by_id(client, ranks):
    first = client.call("pause_generation", {"mode": "wait"})
    second = client.submit(w.ControlCall(call_id=1, method="pause_generation", args=[]))
    calls = [[ranks.take(rank) for rank in (0, 1)] for _ in (first, second)]
    assert [call.args for call, _ in calls] == [[{"mode": "wait"}], []]
    assert len({call.call_id for pair in calls for call in pair}) == 4
    for number, rank in (1, 1), (0, 1), (1, 0), (0, 0), (0, 0):
        answer = {"success": not number, "message": f"{number}/{rank}"}
        ranks.say(w.ControlReplySlim(call_id=calls[number][rank].call_id, **answer))
    for number, handle in enumerate([first, second]):
        answers = [(reply.engine_index, reply.message) for reply in handle.wait().replies]
        assert answers == [(0, f"{number}/0"), (1, f"{number}/1")]
    assert "surplus" in str(eventually(lambda: client.problems)[0])


@gateway_only
def test_a_call_by_name_says_who_is_silent_or_broken(client, ranks):
    handle = client.call("flush_cache")
    ranks.say(msgpack.packb(["ControlReplySlim", ranks.take(1).call_id, "yes"]))
    with pytest.raises(t.BrokenReplyError, match=r"ControlReplySlim\.success"):
        handle.wait()
    with pytest.raises(t.CallTimeoutError, match="0 of 1 replies, none from engine 1"):
        client.call("flush_cache", engines=[1], timeout=0.01).wait()
    with pytest.raises(t.UnsupportedError, match="unknown engine 7"):
        client.call("flush_cache", engines=[7])


def test_a_programs_own_operation(client, ranks):
    @dataclass(slots=True, kw_only=True)
    class WarmUpReqOutput(w.ControlOutput):
        success: bool

    @dataclass(slots=True, kw_only=True)
    class WarmUpReqInput(w.ControlRequest[WarmUpReqOutput]):
        pass

    handle = client.submit(WarmUpReqInput())
    ranks.take_broadcast()
    ranks.say(*[WarmUpReqOutput(success=True)] * 2)
    assert handle.wait().replies == [WarmUpReqOutput(success=True)] * 2


def test_asyncio_cancellation_and_gathering(link):
    async def main():
        async with getattr(t.AsyncClient, link)(engines=2) as client:
            with simulate(client.addresses, ranks=2) as engines:
                await client.wait_ready(PATIENCE)
                engines.delay("update_weights_from_disk", float("inf"), rank=1)
                slow = client.submit(load("slow"))
                with pytest.raises(t.MisuseError, match="use await"):
                    slow.wait()
                with pytest.raises(asyncio.TimeoutError):
                    await asyncio.wait_for(slow, 0.01)
                assert slow.done()
                handles = [client.submit(load(str(number))) for number in range(20)]
                assert await client.submit(w.FlushCacheReqInput())
                engines.send_delayed()
                messages = [result.message for result in await asyncio.gather(*handles)]
                assert messages == [f"loaded version {number}" for number in range(20)]
                with pytest.raises(t.MisuseError, match="waited for already"):
                    await handles[0]

    asyncio.run(main())


def test_a_blocking_clients_handle_can_be_awaited(client, engines):
    async def main():
        return await client.submit(load("A"))

    assert asyncio.run(main()).message == "loaded version A"
