"""Compares the addresses that a handshake names with those that a capture shows."""


def fits(address: str, endpoint: str) -> bool:
    """A handshake may name a host in another way than a packet does, so the port decides."""
    _, port = host_and_port(address)
    return address == endpoint or 0 < port == host_and_port(endpoint)[1]


def host_and_port(address: str) -> tuple[str, int]:
    """An address without a port, such as an `ipc://` path, is all host."""
    host, _, port = address.rpartition(":")
    return (host, int(port)) if port.isdecimal() and len(port) <= 5 else (address, 0)
