import contextlib
import fcntl
import select
import sys

import pytest

import ts_wire as w
from tests.transport.support import (
    PATIENCE,
    Command,
    eventually,
    job,
    link_flags,
    load,
    simulate,
    tokens,
)
from ts_wire import transport as t
from ts_wire.capture import Capture
from ts_wire.cli.link_options import warn_if_exposed
from ts_wire.cli.main import main


@pytest.mark.parametrize("link", ["internal", "gateway"])
def test_it_shows_and_records_a_conversation(link, tmp_path):
    recording = tmp_path / "run"
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(getattr(t.Client, link)(engines=2))
        tap = Command("tap", *link_flags(client.addresses), "--record", recording, "--engines", 2)
        told = stack.enter_context(tap).announced()
        assert all(address.startswith("tcp://127.0.0.1:") for address in told)
        addresses = t.Addresses(*told) if link == "internal" else t.Addresses("", "", *told)
        engines = stack.enter_context(simulate(addresses, ranks=2))
        assert client.submit(load("7")).wait().message == "loaded version 7"
        assert any("UpdateWeightFromDiskReqInput" in line for line in tap.stdout)
        assert len(tokens(client.submit(job(max_new_tokens=3)))) == 3
        engines.drop("flush_cache", rank=1)
        client.submit(w.FlushCacheReqInput())
        assert client.submit(w.IsSleepingReqInput()).wait()
        tap.terminate()
        assert ("1 of 2" if link == "internal" else "none from engine 1") in tap.stdout.read()
        assert tap.wait(PATIENCE) == 1
    assert recording.stat().st_mode & 0o777 == 0o600
    payloads = [message.frames[-1] for message in Capture(recording)]
    assert payloads.count(load("7").encode()) == (1 if link == "internal" else 2)


def test_a_frontend_that_leaves_is_no_engine_s_death():
    with contextlib.ExitStack() as stack:
        with t.Client.gateway() as client:
            tap = Command("tap", *link_flags(client.addresses), "--patience", 0.001, "--messages")
            stack.enter_context(
                simulate(t.Addresses("", "", *stack.enter_context(tap).announced()))
            )
            assert client.submit(w.FlushCacheReqInput()).wait().success
        # Once the tap has dropped it, the engine greets again.
        hellos = (line for line in tap.stdout if "HELLO" in line)
        next(hellos), next(hellos)
        tap.terminate()
        assert "gone" not in tap.stdout.read()


@pytest.mark.skipif(sys.platform != "linux", reason="it sets the size of a pipe")
def test_sigterm_ends_it_while_its_output_is_blocked():
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(t.Client.internal())
        tap = stack.enter_context(Command("tap", *link_flags(client.addresses)))
        fcntl.fcntl(tap.stdout, fcntl.F_SETPIPE_SZ, 4096)
        stack.enter_context(simulate(t.Addresses(*tap.announced())))
        streams = [client.submit(job(max_new_tokens=9)) for _ in range(50)]
        # A second way into the pipe shows when it is full.
        probe = stack.enter_context(open(f"/proc/{tap.pid}/fd/1", "wb"))
        eventually(lambda: not select.select([], [probe], [], 0)[1])
        tap.terminate()
        assert tap.wait(PATIENCE) in (0, 1)
        del streams


def test_a_recording_is_never_overwritten(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").write_text("keep")
    assert main(["tap", "--handshake", "ipc://door", "--record", "run"]) == 2
    assert "exists" in capsys.readouterr().err
    assert (tmp_path / "run").read_text() == "keep"


def test_a_wider_address_gets_a_warning(capsys):
    warn_if_exposed("tcp://127.0.0.1:1", "tcp://localhost:1", "tcp://[::1]:1", "ipc://x", None)
    assert capsys.readouterr().err == ""
    warn_if_exposed("tcp://0.0.0.0:1", "tcp://*:1")
    assert capsys.readouterr().err.count("no authentication") == 2
