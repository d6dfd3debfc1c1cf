"""`--serve`: answers GET /health and GET /metrics from the latest overview.

Both are built from counts, states and the names of engines and rules. The text of a finding may
hold a request's id, so it is never used here.
"""

import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ts_wire.cli.live.overview import STATES, Overview
from ts_wire.cli.status import UsageError

# The most engines that get series of their own. Those in trouble come first.
MOST_ENGINES = 256
_MOST_REASONS = 16
# An overview that is older than this says nothing about the engines.
STALE_SECONDS = 10.0


class Probe(Collector):
    """Serves on threads of its own until it is closed.

    Attributes:
        overview: What it tells. The watcher replaces it as a whole.
    """

    def __init__(self, host: str, port: int, overview: Overview) -> None:
        self.overview = overview
        registry = CollectorRegistry()
        registry.register(self)
        self._metrics = make_wsgi_app(registry)
        try:
            self._server = _ProbeServer(host, port)
        except (OSError, UnicodeError) as error:
            raise UsageError(f"cannot serve at {host}:{port}: {error}") from None
        self._server.set_app(self._answer)
        threading.Thread(target=self._server.serve_forever, args=[0.1], daemon=True).start()

    @property
    def url(self) -> str:
        host, port = self._server.socket.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def collect(self) -> Iterator[Metric]:
        overview = self.overview
        healthy = not self._troubles(overview)
        yield GaugeMetricFamily("ts_wire_healthy", "1 while /health answers 200", healthy)
        yield CounterMetricFamily("ts_wire_messages", "Messages seen", overview.messages)
        yield from _engine_metrics(overview)
        labels = ["rule", "severity"]
        raised = CounterMetricFamily("ts_wire_findings", "Findings that arose", labels=labels)
        cleared = CounterMetricFamily("ts_wire_findings_cleared", "Those that ended", labels=labels)
        for family, counts in (raised, overview.raised), (cleared, overview.cleared):
            for (rule, is_fault), count in counts.items():
                family.add_metric([rule, "fault" if is_fault else "remark"], count)
            yield family

    def _answer(self, request: dict[str, Any], start: Callable[..., Any]) -> Iterable[bytes]:
        if request["PATH_INFO"] == "/metrics":
            metrics: Iterable[bytes] = self._metrics(request, start)
            return metrics
        overview = self.overview
        if request["PATH_INFO"] != "/health":
            status, lines = "404 Not Found", ["there are /health and /metrics"]
        elif troubles := self._troubles(overview):
            status, lines = "503 Service Unavailable", troubles[:_MOST_REASONS]
        else:
            status, lines = "200 OK", [overview.health.text]
        start(status, [("Content-Type", "text/plain; charset=utf-8")])
        body = "".join(f"{line}\n" for line in lines).encode()
        return [] if request["REQUEST_METHOD"] == "HEAD" else [body]

    @staticmethod
    def _troubles(overview: Overview) -> list[str]:
        age = time.monotonic() - overview.made
        if age > STALE_SECONDS:
            return [
                f"unknown: ts-wire is {age:.0f} s behind, as its output is full or it lacks CPU"
            ]
        return overview.troubles()


def _engine_metrics(overview: Overview) -> Iterable[Metric]:
    labels = ["frontend", "engine"]

    def gauge(name: str, meaning: str, *more: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"ts_wire_engine_{name}", meaning, labels=[*labels, *more])

    state = gauge("state", "1 for the state that the engine is in", "state")
    running = gauge("running_requests", "Requests that it has not finished")
    calls = gauge("pending_calls", "Calls that it has not answered")
    silence = gauge("silent_seconds", "Time since its last output")
    rate = gauge("tokens_per_second", "Output tokens a second, over the last few")
    tokens = CounterMetricFamily("ts_wire_engine_tokens", "Output tokens", labels=labels)
    for row, label, tokens_a_second in overview.rows[:MOST_ENGINES]:
        names = [str(row.frontend), label]
        for each in STATES:
            state.add_metric([*names, each], each == row.state)
        running.add_metric(names, row.running)
        calls.add_metric(names, row.calls)
        rate.add_metric(names, tokens_a_second)
        tokens.add_metric(names, row.tokens)
        if row.silent_for is not None:
            silence.add_metric(names, row.silent_for)
    return state, running, calls, silence, rate, tokens


class _QuietHandler(WSGIRequestHandler):
    # A client that connects and says nothing would keep its thread for ever.
    timeout = 10

    def log_message(self, format: str, *arguments: Any) -> None:
        pass


class _ProbeServer(socketserver.ThreadingMixIn, WSGIServer):
    daemon_threads, request_queue_size = True, 64

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _QuietHandler)

    def server_bind(self) -> None:
        """Bind without asking a name server what this host is called."""
        socketserver.TCPServer.server_bind(self)
        self.server_name, self.server_port = self.socket.getsockname()[:2]
        self.setup_environ()

    def handle_error(self, *details: Any) -> None:
        """A client that hangs up or times out is no news."""
