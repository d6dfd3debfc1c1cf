"""Sit between a frontend and its engines, forward every frame, and show and record the traffic.

Name the frontend's addresses, and point the engines at the tap's. It runs until Ctrl-C, then prints
its findings. This is the only way to see ipc:// traffic.
"""

import argparse
import contextlib
import sys
from collections.abc import Iterator

from ts_wire.capture import CapturedMessage, RecordingWriter, Timeline
from ts_wire.cli import link_options, status
from ts_wire.cli.terminal import Terminal
from ts_wire.transport.links import Addresses
from ts_wire.transport.sockets import LOOPBACK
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
    parser.add_argument(
        "--engines", type=int, metavar="N", help="how many ranks answer each control request"
    )
    parser.add_argument("--quiet", action="store_true", help="print only the findings")


def run(arguments: argparse.Namespace) -> int:
    if arguments.engines is not None and arguments.engines < 1:
        raise status.UsageError("--engines must be at least 1")
    timeline, terminal = Timeline(engines=arguments.engines), Terminal(sys.stdout)
    observers: list[Observer] = []

    def show(message: CapturedMessage) -> None:
        entry = timeline.feed(message)
        if not arguments.quiet:
            terminal.entry(entry)
            sys.stdout.flush()

    def observe(message: CapturedMessage) -> None:
        # A full disk or a closed pager must not cut the frontend off from its engines.
        for observer in list(observers):
            try:
                observer(message)
            except OSError as error:
                observers.remove(observer)
                what = "showing" if observer is show else "recording"
                link_options.note(f"stopped {what}, still forwarding: {error}")

    with contextlib.ExitStack() as stack:
        stack.enter_context(link_options.as_a_command())
        stop = stack.enter_context(link_options.stop_signal())
        tap, where = _open(arguments, observe)
        stack.callback(tap.close)
        if arguments.record is not None:
            observers.append(stack.enter_context(_recording(arguments.record)).write)
        observers.append(show)
        link_options.note(f"engines connect to {where}")
        while not stop.is_set():
            tap.relay(0.1)
        tap.relay(0)
    return terminal.findings(timeline.findings())


@contextlib.contextmanager
def _recording(path: str) -> Iterator[RecordingWriter]:
    file = open(path, "xb")  # noqa: SIM115
    try:
        yield RecordingWriter(file)
    finally:
        # What a full disk left in the buffer has been reported already.
        with contextlib.suppress(OSError):
            file.close()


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
