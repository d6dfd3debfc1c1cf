"""What needs a network of its own. Each test runs one function of this file in such a namespace."""

import contextlib
import socket
import subprocess
import sys
import time

import pytest
import zmq

import ts_wire as w
from tests.support import ROOT
from tests.transport.support import PATIENCE, Bare, Ranks, job, load, simulate, tokens
from ts_wire import transport as t

PROMISED_SECONDS = 30


def vanish(*clients):
    """Drops every packet to or from these clients' ports."""
    addresses = [each for c in clients for each in (c.addresses.input, c.addresses.output)]
    ports = ", ".join(address.rpartition(":")[2] for address in addresses)
    drops = "".join(f"tcp {end} {{ {ports} }} drop\n" for end in ("sport", "dport"))
    rules = f"table inet t {{\nchain c {{\ntype filter hook input priority 0\n{drops}}}\n}}\n"
    subprocess.run(["nft", "-f", "-"], input=rules, text=True, check=True)


def a_vanished_host_is_given_up_and_a_busy_engine_is_not():
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(make()) for make in (t.Client.gateway, t.Client.internal)]
        for client in clients:
            stack.enter_context(contextlib.closing(Ranks(client.addresses, 1))).sync(client)

        patient = stack.enter_context(t.Client.gateway())
        bare = stack.enter_context(contextlib.closing(Bare()))
        bare.context.rcvhwm = 1
        busy = bare.socket(zmq.DEALER, patient.addresses.input, b"\0\0")
        capabilities = w.WireCapabilities(request_types=["control"])
        busy.send(w.EngineCoreReadyResponse(capabilities=capabilities).encode())
        # More than the kernel's buffers hold, so the engine's window closes.
        unread = [patient.call("x", {"ballast": bytes(4 << 20)}, timeout=600) for _ in range(12)]

        vanish(*clients)
        started = time.monotonic()
        for handle in [client.submit(load("1"), timeout=PROMISED_SECONDS) for client in clients]:
            with pytest.raises(t.EngineDeadError):
                handle.wait()
        with pytest.raises(t.EngineDeadError):
            clients[0].call("flush_cache", timeout=PROMISED_SECONDS).wait()
        with pytest.raises(t.CallTimeoutError):
            patient.call("x", timeout=max(0, started + 27 - time.monotonic())).wait()
        assert not any(handle.done() for handle in unread)
        assert all(busy.recv_multipart() for _ in unread)


def a_wildcard_address_works_where_the_hosts_name_does_not_resolve():
    socket.sethostname("known-to-nobody.invalid")
    with (
        t.Client.gateway(handshake="tcp://0.0.0.0:5557") as client,
        simulate(t.Addresses("", "", "tcp://127.0.0.1:5557")),
    ):
        assert len(tokens(client.submit(job(max_new_tokens=3), timeout=PATIENCE))) == 3
    with (
        t.Client.internal(input="tcp://0.0.0.0:5558", output="tcp://0.0.0.0:5559") as client,
        pytest.raises(t.CallTimeoutError, match="host's name, which the engines must resolve"),
    ):
        client.wait_ready(0)


@pytest.mark.parametrize(
    "check",
    [
        a_vanished_host_is_given_up_and_a_busy_engine_is_not,
        a_wildcard_address_works_where_the_hosts_name_does_not_resolve,
    ],
)
def test_in_a_namespace(check):
    alone = ["unshare", "--net", "--uts", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    code = f"from {__name__} import {check.__name__} as check; check()"
    subprocess.run([*alone, sys.executable, "-c", code], cwd=ROOT, check=True, timeout=120)
