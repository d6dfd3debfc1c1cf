"""What the commands that open sockets have in common."""

import argparse
import contextlib
import logging
import math
import signal
import sys
import threading
from collections.abc import Iterator

from ts_wire.cli.status import UsageError
from ts_wire.protocol.errors import AddressError, MisuseError
from ts_wire.sockets.addresses import gateway_handshake_address, is_local


def add_link_arguments(parser: argparse.ArgumentParser, title: str) -> None:
    group = parser.add_argument_group(title)
    group.add_argument("--handshake", metavar="ADDRESS", help="the gateway link's handshake")
    group.add_argument(
        "--worker-url", metavar="URL", help="instead: the gateway's ipc:// worker URL"
    )
    group.add_argument("--input", metavar="ADDRESS", help="the internal link's request socket")
    group.add_argument("--output", metavar="ADDRESS", help="the internal link's output socket")


def handshake_of(arguments: argparse.Namespace) -> str | None:
    """Return the gateway link's handshake address, or None if the flags name the internal link."""
    given = [getattr(arguments, name) for name in ("handshake", "worker_url", "input", "output")]
    match given:
        case [str(handshake), None, None, None]:
            return handshake
        case [None, str(url), None, None]:
            return gateway_handshake_address(url)
        case [None, None, str(), str()]:
            return None
    raise UsageError("give --handshake, or --worker-url, or both --input and --output")


def seconds(text: str) -> float:
    value = float(text)
    if math.isnan(value) or value < 0:
        raise ValueError(text)
    return value


def note(text: str) -> None:
    print(f"ts-wire: {text}", file=sys.stderr, flush=True)


def warn_if_exposed(*addresses: str | None) -> None:
    for address in addresses:
        if address is not None and not is_local(address):
            note(f"warning: the wire has no authentication, and other hosts can reach {address}")


@contextlib.contextmanager
def as_a_command() -> Iterator[None]:
    """Print what is logged, and treat a bad address or number as wrong usage."""
    log, handler = logging.getLogger("ts_wire"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("ts-wire: %(message)s"))
    log.addHandler(handler)
    try:
        yield
    except (AddressError, MisuseError) as error:
        raise UsageError(str(error)) from None
    finally:
        log.removeHandler(handler)


@contextlib.contextmanager
def stop_signal() -> Iterator[threading.Event]:
    """Turn Ctrl-C and SIGTERM into an event, so that the command ends between two messages."""
    stop = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM)
    before = {number: signal.signal(number, lambda *_: stop.set()) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
