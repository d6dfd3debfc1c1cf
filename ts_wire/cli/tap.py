"""Sit between a frontend and its engines, forward every frame, and show and record the traffic.

Name the frontend's addresses, and point the engines at the tap's. It runs until Ctrl-C, and prints
findings as they arise and clear. To see engines that are already running, use `ts-wire record`.
"""

import argparse
import contextlib
import threading
import time

from ts_wire.cli import link_options, status
from ts_wire.cli.live import watcher as live
from ts_wire.cli.live.stopping import stopped_by_signal
from ts_wire.sockets.addresses import LOOPBACK, Addresses
from ts_wire.transport.tap import GatewayTap, InternalTap, Observer, Tap

EXAMPLES = """\
examples:
  ts-wire tap --worker-url ipc:///tmp/engine --listen tcp://127.0.0.1:5557 --record run.tswire
  ts-wire tap --input tcp://127.0.0.1:5558 --output tcp://127.0.0.1:5559 \\
      --listen-input tcp://127.0.0.1:6558 --listen-output tcp://127.0.0.1:6559 --engines 2
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    link_options.add_link_arguments(parser, "the frontend")
    group = parser.add_argument_group("where engines connect (by default free loopback ports)")
    group.add_argument("--listen", metavar="ADDRESS", help="gateway link: the handshake")
    group.add_argument("--listen-input", metavar="ADDRESS", help="internal link: requests")
    group.add_argument("--listen-output", metavar="ADDRESS", help="internal link: outputs")
    parser.add_argument("--record", metavar="FILE", help="write a recording to this new file")
    live.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    stop = threading.Event()
    with (
        link_options.as_a_command(),
        stopped_by_signal(stop.set),
        live.Watcher(arguments, "still forwarding") as watcher,
    ):
        tap, where = _open(arguments, watcher.observe)
        with contextlib.closing(tap):
            if arguments.record is not None:
                watcher.record_to(arguments.record)
            watcher.announce(f"engines connect to {where}")
            while not stop.is_set():
                # While the tap holds traffic back, the silence is not the engines'.
                started = time.time()
                tap.relay(0.1)
                watcher.advance(started, tap.take_changes())
            tap.relay(0)
        return watcher.finish()


def _open(arguments: argparse.Namespace, observe: Observer) -> tuple[Tap, str]:
    handshake = link_options.handshake_of(arguments)
    listen_input, listen_output = arguments.listen_input, arguments.listen_output
    link_options.warn_if_exposed(arguments.listen, listen_input, listen_output)
    if handshake is not None:
        if listen_input or listen_output:
            raise status.UsageError("on the gateway link the tap takes only --listen")
        gateway = GatewayTap(handshake, arguments.listen or LOOPBACK, observe)
        return gateway, f"handshake {gateway.address}"
    if arguments.listen:
        raise status.UsageError("on the internal link give --listen-input and --listen-output")
    listen = Addresses(listen_input or LOOPBACK, listen_output or LOOPBACK)
    internal = InternalTap(Addresses(arguments.input, arguments.output), listen, observe)
    return internal, str(internal.addresses)
