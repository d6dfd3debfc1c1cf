"""The frontend's side of the gateway link's handshake, for the client and for `ts-wire check`."""

from collections.abc import Callable

from ts_wire.errors import WireError
from ts_wire.protocol import handshake
from ts_wire.sockets import descriptors
from ts_wire.sockets.addresses import Addresses, is_wildcard
from ts_wire.sockets.context import Socket, receive_with_source, send


def greet(
    socket: Socket,
    wanted: Addresses,
    bound: Addresses,
    on_hello: Callable[[int], object] = lambda index: None,
    report: Callable[[WireError], object] = lambda problem: None,
) -> None:
    """Answer each `HELLO` that has come with the addresses to connect to.

    `on_hello` gets the engine's index, and raises a `WireError` to turn it away.
    """
    while (message := receive_with_source(socket)) is not None:
        connection, (identity, *frames) = message
        try:
            index = handshake.index_of(identity)
            if handshake.is_hello(frames):
                on_hello(index)
                # An engine may not know this host's name, but it has just reached this address.
                host = descriptors.local_host(connection, bound.handshake or "")
                input = _on_host(host, wanted.input, bound.input)
                output = _on_host(host, wanted.output, bound.output)
                send(socket, [identity, handshake.invitation(input, output)])
        except WireError as error:
            report(error)


def _on_host(host: str | None, wanted: str, bound: str) -> str:
    if host is None or not is_wildcard(wanted):
        return bound
    return f"tcp://{host}:{bound.rpartition(':')[2]}"
