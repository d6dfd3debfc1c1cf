"""HTTP servers on loopback that answer as the stock frontend and the gateway were seen to."""

import contextlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from tests.transport.support import PATIENCE


class Frontend:
    """An engine's control routes.

    Attributes:
        script: By route, what to answer in place of the usual: `(status, body)`, the bytes of a
            whole response, or a function of the body that returns one of those, or None.
        posts: The route and body of each POST.
    """

    def __init__(self):
        self.script, self.posts = {}, []
        self.version, self.is_paused, self.requests = "boot", False, 0

    @property
    def routes(self):
        return [route for route, _ in self.posts]

    def answer(self, target, body):
        if body is not None:
            self.posts.append((target, body))
        scripted = self.script.get(target)
        scripted = scripted(body) if callable(scripted) else scripted
        if scripted is not None:
            return scripted
        if target == "get_weight_version":
            return 200, {"weight_version": self.version}
        if target == "v1/loads":
            return 200, {"loads": [{"num_reqs": 0}, {"num_reqs": self.requests}]}
        if body is None:
            return 404, {"detail": "Not Found"}
        if target in ("pause_generation", "continue_generation") or body.get("abort_all"):
            self.is_paused = target == "pause_generation"
        self.version = body.get("weight_version", self.version)
        return 200, {"success": True, "message": "done"}


class Gateway:
    """Its selectors know `role=` and `id=`. A worker that is None cannot be reached."""

    def __init__(self, **workers):
        self.workers, self.facts = workers, {name: {} for name in workers}

    def answer(self, target, body):
        path, query = urlsplit(target)[2:4]
        listing = [
            {"id": name, "url": f"http://{name}.invalid", **self.facts.get(name, {})}
            for name in self.workers
        ]
        match path.split("/", 5):
            case ["v1", "rl", "workers"]:
                return 200, {"workers": listing}
            case ["v1", "rl", "workers", name, "engine", route]:
                if self.workers[name] is None:
                    return 502, {"error": "upstream_unreachable", "message": "not connected"}
                status, said = self.workers[name].answer(route, body)
                return status, {"worker_id": name, "status": status, "body": said}
            case ["v1", "rl", "engine", *route]:
                terms = [term.split("=") for term in parse_qs(query)["selector"][0].split(",")]
                names = [each["id"] for each in listing if all(each[k] == v for k, v in terms)]
                return self._fan_out(names, "/".join(route), body)

    def _fan_out(self, names, route, body):
        if not names:
            return 400, {"error": "no_workers_match", "message": "no workers match"}
        results, failed = {}, []
        for name in names:
            if self.workers[name] is None:
                failed.append({"worker_id": name, "message": "not connected"})
                continue
            status, said = self.workers[name].answer(route, body)
            results[name] = {"status": status, "body": said}
            if status != 200:
                failed.append({"worker_id": name, "message": f"HTTP {status}"})
        return 207 if failed else 200, {"results": results, "failed": failed}


class Servers(contextlib.ExitStack):
    """`serve(mock)` gives the mock a `url`, and `tokens`: each request's Authorization header."""

    def __init__(self):
        super().__init__()
        self.ended = threading.Event()

    def serve(self, mock):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                mock.tokens.append(self.headers["Authorization"])
                content = self.rfile.read(int(self.headers["Content-Length"] or 0))
                answer = mock.answer(self.path[1:], json.loads(content) if content else None)
                with contextlib.suppress(OSError):
                    self.wfile.write(answer if isinstance(answer, bytes) else raw(*answer))

            do_POST = do_GET  # noqa: N815

        server = _Server(("127.0.0.1", 0), Handler)
        mock.url, mock.tokens = f"http://127.0.0.1:{server.server_port}", []
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        for undo in (server.server_close, thread.join, server.shutdown, self.ended.set):
            self.callback(undo)
        return mock

    def frontends(self, count):
        return [self.serve(Frontend()) for _ in range(count)]

    def closed_port(self):
        """Return a URL that refuses connections: its port is bound, and nothing listens."""
        holder = self.enter_context(socket.socket())
        holder.bind(("127.0.0.1", 0))
        return f"http://127.0.0.1:{holder.getsockname()[1]}"

    def hang(self, body):
        self.ended.wait(PATIENCE)
        return b""


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


def raw(status, body, headers=""):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"HTTP/1.1 {status} -\r\nContent-Length: {len(content)}\r\n{headers}\r\n"
    return head.encode() + content
