"""Where engines connect, and what an address says about who can reach it."""

import ipaddress
import os
from dataclasses import dataclass
from typing import final

from ts_wire.protocol.errors import AddressError
from ts_wire.text import quoted

LOOPBACK = "tcp://127.0.0.1:*"
_WILDCARD_HOSTS = ("*", "0.0.0.0", "[::]")


@final
@dataclass(frozen=True, slots=True)
class Addresses:
    """Where engines connect. The internal link has no `handshake`."""

    input: str
    output: str
    handshake: str | None = None

    def __str__(self) -> str:
        first = "" if self.handshake is None else f"handshake {self.handshake}, "
        return f"{first}input {self.input}, output {self.output}"


def beside(address: str) -> str:
    """Return a free address that is exactly as reachable as this one."""
    check_address(address)
    return f"tcp://{_host(address)}:*" if address.startswith("tcp://") else "ipc://*"


def is_wildcard(address: str) -> bool:
    """Return whether the address stands for all of this host's interfaces."""
    return address.startswith("tcp://") and _host(address) in _WILDCARD_HOSTS


def is_local(address: str) -> bool:
    """Return whether only this host can reach the address."""
    if not address.startswith("tcp://") or _host(address) == "localhost":
        return True
    try:
        return ipaddress.ip_address(_host(address).strip("[]")).is_loopback
    except ValueError:
        return False


def gateway_handshake_address(worker_url: str) -> str:
    """Return where the gateway listens for the engines of its worker `ipc://PATH`."""
    if not isinstance(worker_url, str) or not worker_url.startswith("ipc://") or not worker_url[6:]:
        raise AddressError(f"a worker URL looks like ipc:///tmp/engine, not {quoted(worker_url)}")
    fnv1a = 0xCBF29CE484222325
    for byte in os.fsencode(worker_url[6:]):
        fnv1a = (fnv1a ^ byte) * 0x100000001B3 % (1 << 64)
    return f"tcp://127.0.0.1:{20000 + fnv1a % 10000}"


def _host(address: str) -> str:
    return address[6:].rpartition(":")[0]


def check_address(address: object) -> None:
    if isinstance(address, str) and address.isprintable():
        port = address.rpartition(":")[2]
        has_port = port == "*" or (port.isascii() and port.isdigit() and int(port[:6]) < 1 << 16)
        if address.startswith("tcp://") and _host(address) and has_port:
            return
        if address.startswith("ipc://") and address[6:]:
            return
    raise AddressError(f"expected tcp://HOST:PORT or ipc://PATH, got {quoted(address)}")
