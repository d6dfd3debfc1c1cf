"""Nothing that is meant for one frontend reaches the next, whatever the server was doing."""

import contextlib
import threading
from dataclasses import replace

import msgpack
import pytest
import zmq

import ts_wire as w
from tests.transport.support import (
    PATIENCE,
    REGISTRATION,
    Bare,
    eventually,
    job,
    load,
    simulate,
    tokens,
)
from ts_wire import transport as t
from ts_wire.server import attachment


@pytest.fixture
def addresses(link, short_directory):
    names = ["input", "output"] + ["handshake"] * (link == "gateway")
    return {name: f"ipc://{short_directory}/{name}" for name in names}


@pytest.fixture
def frontend(link, addresses):
    return lambda: getattr(t.Client, link)(**addresses)


@pytest.fixture
def endpoint(link, addresses):
    """It is there before the first frontend."""
    if link == "gateway":
        endpoint = t.EngineEndpoint.gateway(addresses["handshake"], REGISTRATION)
    else:
        endpoint = t.EngineEndpoint.internal(**addresses)
    with endpoint:
        yield endpoint


@pytest.mark.parametrize("busy_with", ["load", "step"])
def test_a_restart_while_the_model_is_busy(frontend, endpoint, busy_with):
    is_busy, may_go_on = threading.Event(), threading.Event()

    def work(what):
        if what == busy_with:
            is_busy.set()
            assert may_go_on.wait(PATIENCE)

    def step(running):
        work("step")
        for each in running:
            each.add(each.tokens[0])

    def from_disk(request):
        work("load")
        if request.weight_version != "old":
            raise FileNotFoundError(request.model_path)

    # A flush would be refused once the job has filled a page.
    old_load = replace(load("old"), flush_cache=False)
    server = t.EngineServer(step, vocab_size=9, max_model_len=1 << 20)
    server.on(w.UpdateWeightFromDiskReqInput, from_disk)
    thread = threading.Thread(target=server.serve, args=[endpoint])
    thread.start()
    with contextlib.ExitStack() as stack:
        for undo in thread.join, endpoint.close, may_go_on.set:
            stack.callback(undo)
        with frontend() as first:
            first.wait_ready(PATIENCE)
            _kept = first.submit(job([1], rid="same")), first.submit(old_load)
            assert is_busy.wait(PATIENCE)
        second = stack.enter_context(frontend())
        missing = second.submit(load("missing"))
        stream = second.submit(job([2], rid="same", max_new_tokens=3))
        # ZMQ by itself would have reconnected within 0.2 s.
        with pytest.raises(t.CallTimeoutError):
            second.wait_ready(0.4)
        may_go_on.set()
        assert "FileNotFoundError" in missing.wait().message
        assert tokens(stream) == [2, 2, 2]
        assert second.problems == []


def test_outputs_are_dropped_until_the_loss_has_been_dealt_with(frontend, endpoint):
    def row(token):
        return w.OutputRow("same", [token], "stop", 2, 1, 0, [], [])

    with frontend() as first:
        _kept = first.submit(job(rid="same"))
        assert endpoint.receive(PATIENCE).rid == "same"
    with frontend() as second:
        stream = second.submit(job(rid="same"))
        gone = endpoint._attachment
        eventually(lambda: endpoint.wait_ready(PATIENCE) or endpoint._attachment is not gone)
        endpoint.send_rows([row(1)])
        assert endpoint.receive(0) == t.FrontendLost()
        endpoint.send_rows([row(2)])
        assert endpoint.receive(PATIENCE).rid == "same"
        endpoint.send_rows([row(3)])
        assert tokens(stream) == [3]


@pytest.mark.parametrize("link", ["internal"])
def test_the_aborts_that_a_release_remembers_end_with_their_frontend(frontend):
    ids = "frozen", "held", "never sent"
    with frontend() as first, simulate(first.addresses, revision="release-0.1.1") as engine:
        frozen = first.submit(job(rid="frozen"))
        assert first.submit(w.PauseSchedulerReqInput(mode="keep")).wait()
        held = first.submit(job(rid="held"))
        assert first.abort(frozen.rid, held.rid, "never sent").wait()
        assert first.submit(w.IsSleepingReqInput()).wait()
        first.close()
        with frontend() as second:
            streams = [second.submit(job(rid=rid, max_new_tokens=2)) for rid in ids]
            assert second.submit(w.IsSleepingReqInput()).wait()
            assert engine.state()["held"] == list(ids)
            assert second.submit(w.ResumeSchedulerReqInput()).wait()
            assert [len(tokens(each)) for each in streams] == [2, 2, 2]


@pytest.mark.parametrize("link", ["gateway"])
def test_an_invitation_that_leads_nowhere_is_given_up(addresses, frontend, endpoint, monkeypatch):
    with contextlib.closing(Bare()) as first, monkeypatch.context() as patch:
        patch.setattr(attachment, "_INVITATION_SECONDS", 0)
        door = first.socket(zmq.ROUTER)
        door.bind(addresses["handshake"])
        eventually(lambda: endpoint.receive(0) or door.poll(0))
        nowhere = [addresses["input"] + "-gone"]
        invitation = {"addresses": {"inputs": nowhere, "outputs": nowhere}}
        door.send_multipart([door.recv_multipart()[0], msgpack.packb(invitation)])
        eventually(lambda: endpoint.receive(0) or door.poll(0))
    with frontend() as second:
        second.submit(load("1"))
        assert endpoint.receive(PATIENCE).request == load("1")
