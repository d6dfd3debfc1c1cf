"""One HTTP request and its response. Nothing else in the package touches httpx.

Each request gets a transport, and so a connection, of its own:

- A kept connection may be closed by the server just as a request goes out, and then nobody can
  tell whether that was carried out.
- httpx's pool takes quadratic time in the number of open connections.
- A bare transport follows no redirect, retries nothing, and reads no proxy or password from the
  environment, so the token goes only where it was meant to.
"""

import json
import logging
import os
import socket
import ssl
from collections.abc import Callable
from typing import Any, NamedTuple, final

import httpx

from ts_wire.client.http.secret import VARIABLE, Secret
from ts_wire.protocol.errors import (
    AddressError,
    BrokenReplyError,
    CallTimeoutError,
    EngineDeadError,
)
from ts_wire.text import quoted

CONNECT_SECONDS = 20.0
LARGEST_BODY = 16 << 20
NOT_JSON: Any = object()

# At the debug level it logs each response's headers, in which a server may echo the token.
_LIBRARY_LOG = logging.getLogger("httpcore.http11")
# A load is silent for minutes. These probes notice within 25 s that its host has vanished.
_PROBES = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}
_SOCKET_OPTIONS = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in _PROBES.items()
    if hasattr(socket, name)
]


class Response(NamedTuple):
    """`body` is the decoded JSON, or `NOT_JSON`."""

    status: int
    body: Any


def base_url(given: object) -> str:
    """Return a URL that routes can be appended to, or raise `AddressError`."""
    if not isinstance(given, str):
        raise AddressError(f"give each URL as a string of its own, not {quoted(given)}")
    if any(mark in given for mark in "@?#"):
        # What stands there may be a password, so the URL is not repeated.
        raise AddressError(
            f"a URL takes no user, password, query or fragment; a token goes in {VARIABLE}"
        )
    text = given.strip().rstrip("/")
    try:
        url = httpx.URL(text)
        if url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 1 << 16:
            return text
    except (httpx.InvalidURL, UnicodeError):
        pass
    raise AddressError(f"a URL looks like http://HOST:PORT, not {quoted(given)}")


@final
class Exchanger:
    def __init__(self, secret: Secret, *, needs_tls: bool) -> None:
        self.secret = secret
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if needs_tls:
            self._tls.load_default_certs()
        _LIBRARY_LOG.addFilter(secret)

    def close(self) -> None:
        _LIBRARY_LOG.removeFilter(self.secret)

    async def exchange(
        self, url: str, body: bytes | None, on_sending: Callable[[], None] = lambda: None
    ) -> Response:
        """POST the body, or GET if there is none. `on_sending` precedes the first byte.

        Raises:
            CallError: No whole response came.
        """

        async def trace(event: str, _: object) -> None:
            if event.endswith("send_request_headers.started"):
                on_sending()

        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        request = httpx.Request(
            "GET" if body is None else "POST",
            url,
            content=body,
            headers=headers | self.secret.headers(),
            extensions={"timeout": {"connect": CONNECT_SECONDS}, "trace": trace},
        )
        try:
            return await self._send(request)
        except httpx.ConnectTimeout:
            kind: Any = CallTimeoutError
            reason = f"no connection within {CONNECT_SECONDS:g} s"
        except httpx.ConnectError as error:
            kind, reason = EngineDeadError, f"cannot connect: {_root_cause(error)}"
        except (httpx.TransportError, OSError) as error:
            kind, reason = EngineDeadError, f"the connection broke: {_root_cause(error)}"
        # Raised out here, so that it does not keep httpx's error, which may quote the server.
        raise kind(self.secret.hide(reason)[:300])

    async def _send(self, request: httpx.Request) -> Response:
        transport = httpx.AsyncHTTPTransport(verify=self._tls, socket_options=_SOCKET_OPTIONS)
        content = bytearray()
        async with transport:
            response = await transport.handle_async_request(request)
            async for chunk in response.aiter_raw():
                content += chunk
                if len(content) > LARGEST_BODY:
                    raise BrokenReplyError(f"the body is larger than {LARGEST_BODY >> 20} MiB")
        try:
            return Response(response.status_code, json.loads(content))
        except (ValueError, RecursionError):
            return Response(response.status_code, NOT_JSON)


def _root_cause(error: BaseException) -> str:
    """Return "Connection refused" where httpx says "All connection attempts failed"."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, (socket.gaierror, ssl.SSLError)):
            return str(cause)
        if isinstance(cause, OSError) and cause.errno:
            return os.strerror(cause.errno)
        # A name with several addresses fails with a group of errors.
        cause = getattr(cause, "exceptions", [cause.__cause__ or cause.__context__])[0]
    return str(error) or type(error).__name__
