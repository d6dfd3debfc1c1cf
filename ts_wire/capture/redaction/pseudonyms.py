"""Stand-ins for names, hosts, paths and stop tokens. Equal originals get equal stand-ins."""

import hashlib
import ipaddress
import re
import secrets

from ts_wire.capture.message import GATEWAY_INPUT, GATEWAY_OUTPUT

_ADDRESS = re.compile(r"(?P<scheme>tcp://)?(?P<host>\[[^\]]*\]|[^:/]+)(?P<port>:(\d{1,5}|\*))?")
_NAMELESS_SOCKET = re.compile(r"socket:[0-9]+")
_LOCAL_HOSTS = ("127.0.0.1", "localhost", "0.0.0.0", "*", "::", "::1", "[::]", "[::1]")
# Set aside for benchmarks by RFC 2544, so these are nobody's.
_SPARE_HOSTS = ipaddress.IPv4Network("198.18.0.0/15")
_MOST_REMEMBERED = 1 << 16


class Pseudonyms:
    def __init__(self) -> None:
        # The key is never written, so nobody can test a guess against a pseudonym.
        self._key = secrets.token_bytes(32)
        self._hosts: dict[str, str] = {}
        self._stop_tokens: dict[int, int] = {}

    def digest(self, data: str | bytes) -> str:
        data = data.encode(errors="surrogatepass") if isinstance(data, str) else data
        return hashlib.blake2b(data, key=self._key, digest_size=6).hexdigest()

    def name(self, name: str) -> str:
        return f"anon_{self.digest(name)}"

    def address(self, address: str) -> str:
        """Keep the scheme, a local host and the port. A path stays a path."""
        path = address.removeprefix("ipc://")
        if path != address or path.startswith(("/", "@")):
            # These ends show which of a gateway's sockets belong together.
            end = next(filter(path.endswith, (GATEWAY_INPUT, GATEWAY_OUTPUT)), "")
            return f"{address.removesuffix(path)}/{self.name(path.removesuffix(end))}{end}"
        if address in _LOCAL_HOSTS or _NAMELESS_SOCKET.fullmatch(address):
            return address
        parts = _ADDRESS.fullmatch(address)
        if parts is None:
            return self.name(address)
        return f"{parts['scheme'] or ''}{self._host(parts['host'])}{parts['port'] or ''}"

    def stop_token(self, token: int) -> int:
        if len(self._stop_tokens) < _MOST_REMEMBERED:
            self._stop_tokens.setdefault(token, len(self._stop_tokens) + 1)
        return self._stop_tokens.get(token, _MOST_REMEMBERED + 1)

    def output_token(self, token: int) -> int:
        return self._stop_tokens.get(token, 0)

    def _host(self, host: str) -> str:
        if host in _LOCAL_HOSTS:
            return host
        if len(self._hosts) < _MOST_REMEMBERED:
            self._hosts.setdefault(host, str(_SPARE_HOSTS[len(self._hosts) + 1]))
        return self._hosts.get(host) or self.name(host)
