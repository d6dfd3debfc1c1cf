"""Arguments, bounds, threads, and what is left after closing."""

import asyncio
import contextlib
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ts_wire as w
from tests.support import ROOT
from tests.transport.support import PATIENCE, Ranks, eventually, job, load, simulate, tokens
from ts_wire import transport as t


def footprint():
    """Threads, ZMQ's own included, and open descriptors."""
    found = set(threading.enumerate())
    for path in *Path("/proc/self/task").glob("*"), *Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(FileNotFoundError):
            found.add((path, os.readlink(path) if path.is_symlink() else None))
    return found


@pytest.mark.parametrize("face", ["blocking", "asyncio"])
def test_closing_leaves_nothing(link, face, short_directory):
    names = ["input", "output"] if link == "internal" else ["handshake"]
    addresses = {name: f"ipc://{short_directory}/{name}" for name in names}

    async def main():
        before = footprint()
        client = getattr(t.Client if face == "blocking" else t.AsyncClient, link)(**addresses)
        with simulate(client.addresses) as engine:
            engine.drop("flush_cache")
            stream, handle = client.submit(job()), client.submit(w.FlushCacheReqInput())
            await anext(stream)
            assert footprint() - before
            for _ in range(2):
                client.close() if face == "blocking" else await client.close()
            with pytest.raises(t.ClosedError, match="FlushCacheReqInput: the client is closed"):
                await handle
            with pytest.raises(t.ClosedError):
                client.submit(w.FlushCacheReqInput())
            assert engine.wait_until(lambda: not engine.state()["running"])
        # A joined thread can take a moment to leave the kernel's list, an earlier test's too.
        eventually(lambda: footprint() <= before)
        assert not Path(client.addresses.input[6:]).exists()
        assert link == "internal" or not Path(client.addresses.input[6:]).parent.exists()

    asyncio.run(main())
    assert os.listdir(short_directory) == []


def test_an_address_in_use_is_refused_and_left_alone(short_directory):
    document = Path(short_directory, "notes")
    document.write_text("keep")
    with t.Client.internal(input=f"ipc://{short_directory}/in") as first:
        for taken in first.addresses.input, first.addresses.output, f"ipc://{document}":
            with pytest.raises(t.AddressError, match="cannot bind"):
                t.Client.internal(input=taken, output=f"ipc://{short_directory}/out")
        with simulate(first.addresses):
            assert first.submit(w.FlushCacheReqInput()).wait()
    assert document.read_text() == "keep"
    assert os.listdir(short_directory) == ["notes"]


@pytest.mark.parametrize(
    "address",
    ["", "127.0.0.1:5", "tcp://127.0.0.1", "tcp://127.0.0.1:70000", "ipc://", 5, "ipc://\0"],
)
def test_a_malformed_address(address):
    with pytest.raises(t.AddressError, match="expected tcp://HOST:PORT"):
        t.Client.internal(input=address)


def test_defaults_bind_loopback(client):
    addresses = client.addresses
    for address in filter(None, [addresses.input, addresses.output, addresses.handshake]):
        assert address.startswith("tcp://127.0.0.1:")


def test_wrong_arguments(client):
    for timeout in -1, float("nan"), "5", True:
        with pytest.raises(t.MisuseError, match="timeout"):
            client.submit(w.FlushCacheReqInput(), timeout=timeout)
    for request in w.FlushCacheReqInput, w.HealthCheckOutput(), t.InferenceJobBuilder([1]):
        with pytest.raises(t.UnsupportedError, match="submit takes"):
            client.submit(request)
    with pytest.raises(w.EncodeError, match="weight_version"):
        client.submit(load(7))
    with pytest.raises(t.MisuseError, match="reset takes"):
        client.reset(w.FlushCacheReqOutput)
    with pytest.raises(t.MisuseError, match="engines must be"):
        t.Client.internal(engines=0)
    with pytest.raises(t.MisuseError, match="running event loop"):
        t.AsyncClient.internal()


def test_the_internal_link_has_no_calls_by_name():
    with t.Client.internal() as client, pytest.raises(t.UnsupportedError, match="by name"):
        client.call("flush_cache")


def test_memory_bound_calls_get_longer():
    with t.Client.gateway() as client:
        assert client.submit(w.FlushCacheReqInput()).timeout == client.call("x").timeout == 60
        assert client.submit(w.ReleaseMemoryOccupationReqInput()).timeout == 1800
        assert client.call("update_weights_from_disk").timeout == 1800
        assert client.submit(load("1"), timeout=float("inf")).timeout == float("inf")


def test_calls_and_streams_are_bounded_apart(link):
    with getattr(t.Client, link)(max_pending=2) as client:
        streams = [client.submit(job()) for _ in range(2)]
        calls = [client.submit(load("1")) for _ in streams]
        for request in job(), load("1"):
            with pytest.raises(t.QueueFullError, match="max_pending"):
                client.submit(request)
        calls[0].cancel()
        assert not client.submit(load("1")).done()


def test_an_engine_that_reads_nothing_fills_a_bounded_queue():
    with (
        t.Client.gateway(max_pending=2) as client,
        contextlib.closing(Ranks(client.addresses, 1)),
    ):
        client.wait_ready(PATIENCE)
        for _ in range(20_000):
            handle = client.call("x", {"ballast": bytes(10_000)})
            if not handle.cancel():
                break
        with pytest.raises(t.QueueFullError, match="stopped reading"):
            handle.wait()


def test_a_dead_worker_is_an_error(client, ranks, monkeypatch):
    handle = client.submit(load("1"))
    monkeypatch.setattr(client._carrier._session, "on_output", lambda *_: 1 / 0)
    ranks.say(b"anything")
    for attempt in handle.wait, lambda: client.submit(load("2")):
        with pytest.raises(t.ClosedError, match="I/O worker died of ZeroDivisionError"):
            attempt()


@pytest.mark.parametrize("link", ["internal", "gateway", "http"])
def test_a_client_ends_with_its_loop(link):
    async def start():
        return getattr(t.AsyncClient, link)(*["http://worker.invalid"] * (link == "http"))

    before = set(threading.enumerate())
    client = asyncio.run(start())
    assert set(threading.enumerate()) <= before
    with pytest.raises(t.ClosedError, match="event loop has ended"):
        client.submit(load("1"))


def test_a_client_whose_loop_has_ended_says_so():
    async def start():
        client = t.AsyncClient.internal()
        return client, client.submit(load("1"))

    async def finish(client, handle):
        async with client:
            with pytest.raises(t.ClosedError, match="I/O worker is gone"):
                await handle

    asyncio.run(finish(*asyncio.run(start())))


FORKING = """
import os, sys
import ts_wire as w
from ts_wire.transport import Client, ClosedError

client = Client.gateway(handshake=sys.argv[1], input="tcp://127.0.0.1:*")
handle = client.submit(w.FlushCacheReqInput())
(from_child, to_parent), (from_parent, to_child) = os.pipe(), os.pipe()
if os.fork() == 0:
    for attempt in handle.wait, lambda: client.submit(w.FlushCacheReqInput()):
        try:
            attempt()
        except ClosedError as error:
            print(error, flush=True)
    client.close()
    os.write(to_parent, b"!")
    os.read(from_parent, 1)
    os._exit(0)
os.read(from_child, 1)
try:
    print("still there:", os.path.exists(sys.argv[1][6:]))
    client.close()
    again = Client.gateway(handshake=sys.argv[1], input=client.addresses.input)
    print("bound again")
finally:
    os.write(to_child, b"!")
    os.wait()
"""


def test_a_forked_child_gets_errors_and_holds_no_port_and_exiting_cleans_up(short_directory):
    command = [sys.executable, "-c", FORKING, f"ipc://{short_directory}/door"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE)
    assert result.stdout.count("does not survive a fork") == 2, result.stderr
    assert result.stdout.endswith("still there: True\nbound again\n"), result.stderr
    assert os.listdir(short_directory) == []


def test_many_threads_share_a_client(client, engines):
    def work(number):
        assert len(tokens(client.submit(job(max_new_tokens=3)))) == 3
        return client.submit(load(str(number))).wait().message

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(80))) == [f"loaded version {n}" for n in range(80)]
    assert client.problems == []


def test_64_engines():
    with t.Client.gateway(engines=64) as client, simulate(client.addresses, ranks=64):
        replies = client.call("flush_cache").wait().replies
        assert [reply.engine_index for reply in replies] == list(range(64))
        assert len(client.submit(w.IsSleepingReqInput()).wait().replies) == 64


def test_a_surplus_engine_is_reported_and_not_invited():
    with t.Client.gateway() as client, simulate(client.addresses, first_index=5):
        client.wait_ready(PATIENCE)
        with simulate(client.addresses, first_index=6):
            assert "ignored engine 6" in str(eventually(lambda: client.problems)[0])
            assert client.call("flush_cache").wait().replies[0].engine_index == 5
