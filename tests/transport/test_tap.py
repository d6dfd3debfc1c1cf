import contextlib
import os
import threading

import pytest
import zmq

import ts_wire as w
from tests.transport.support import PATIENCE, Ranks, job, load, loaded, simulate
from ts_wire import transport as t
from ts_wire.capture import Timeline
from ts_wire.sockets.context import Sockets, events
from ts_wire.transport import tap_poller
from ts_wire.transport.tap import GatewayTap, InternalTap
from ts_wire.transport.tap_poller import TapPoller


@pytest.fixture
def seen():
    return []


@pytest.fixture
def tapped(client, seen, short_directory):
    """The addresses at which engines reach the client through a tap."""
    first, second = (f"ipc://{short_directory}/{name}" for name in "ab")
    if client.addresses.handshake:
        tap = GatewayTap(client.addresses.handshake, first, seen.append)
        addresses = t.Addresses("", "", tap.address)
    else:
        tap = InternalTap(client.addresses, t.Addresses(first, second), seen.append)
        addresses = tap.addresses
    stop = threading.Event()

    def relay():
        with contextlib.closing(tap):
            while not stop.is_set():
                tap.relay(0.02)

    thread = threading.Thread(target=relay)
    thread.start()
    yield addresses
    stop.set()
    thread.join()
    assert os.listdir(short_directory) == []


def test_frames_pass_untouched(client, tapped, seen):
    # An array header wider than needed, which decoding and encoding again would shorten.
    wide = b"\xdc\x00\x06" + loaded("A").encode()[1:]
    with contextlib.closing(Ranks(tapped)) as ranks:
        handle = client.submit(load("A"))
        assert ranks.take_broadcast() == load("A")
        ranks.outputs[0].send_multipart([b"\xc1", b"", b"more"])
        ranks.say(wide, wide)
        assert handle.wait().message == "A"
    outputs = [message.frames for message in seen if message.socket == "output"]
    assert outputs == [[b"\xc1", b"", b"more"], [wide], [wide]]
    assert len(client.problems) == 1


def test_a_death_and_a_replacement_show_through(client, tapped, seen):
    with simulate(tapped, ranks=2) as engines:
        engines.die("flush_cache")
        with pytest.raises(t.EngineDeadError):
            client.submit(w.FlushCacheReqInput()).wait()
    with simulate(tapped, ranks=2):
        client.wait_ready(PATIENCE)
        assert client.submit(w.FlushCacheReqInput()).wait()
        timeline = Timeline(engines=2)
        entries = [timeline.feed(message) for message in list(seen)]
    first_reply = next(each for each in entries if each.reply_to is not None)
    closes = [e.index for e in entries for change in e.message.changes if change.kind == "closed"]
    assert first_reply.reply_to >= max(closes)


def test_a_burst_arrives_whole_and_in_order(client, tapped):
    with contextlib.closing(Ranks(tapped)) as ranks:
        streams = [client.submit(job([4] * 90, rid=str(n), devices=[0])) for n in range(3000)]
        assert [ranks.take().rid for _ in streams] == [stream.rid for stream in streams]


def test_idle_sockets_are_not_asked(monkeypatch):
    asked, received = [], []
    monkeypatch.setattr(tap_poller, "events", lambda each: asked.append(each) or events(each))
    with contextlib.closing(Sockets()) as sockets, contextlib.closing(TapPoller()) as poller:
        busy, *idle = [sockets.open(zmq.PULL) for _ in range(20)]
        for each in busy, *idle:
            poller.watch(each, lambda each=each: received.append(each.recv()))
        busy.bind("inproc://busy")
        sender = sockets.open(zmq.PUSH)
        sender.connect("inproc://busy")
        asked.clear()
        sender.send(b"x")
        poller.poll(PATIENCE)
    assert (received, asked) == ([b"x"], [busy])
