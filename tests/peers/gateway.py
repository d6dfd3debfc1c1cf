"""Starts the real gateway, on loopback only, and talks HTTP to it."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.transport.support import PATIENCE, eventually
from ts_wire.transport import gateway_handshake_address


def _bound(port=0):
    holder = socket.socket()
    try:
        holder.bind(("127.0.0.1", port))
    except OSError:
        holder.close()
        return None
    return holder


def worker_url(prefix):
    """The handshake port follows from the path, so try paths until it is a free one."""
    for number in range(100):
        url = f"ipc://{prefix}engine{number}"
        holder = _bound(int(gateway_handshake_address(url).rpartition(":")[2]))
        if holder is not None:
            holder.close()
            return url
    raise AssertionError("no handshake port is free")


class Gateway:
    def __init__(self, model, worker_url, port, pid=None, worker_urls=()):
        self.model, self.worker_url, self.port = model, worker_url, port
        self.pid, self.worker_urls = pid, worker_urls

    @contextlib.contextmanager
    def open(self, path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        with contextlib.closing(connection):
            if body is None:
                connection.request("GET", path)
            else:
                headers = {"Content-Type": "application/json"}
                connection.request("POST", path, json.dumps(body), headers)
            with connection.getresponse() as response:
                yield response

    def ask(self, path, body=None):
        with self.open(path, body) as response:
            return response.status, response.read().decode()

    def wait_ready(self):
        def is_ready():
            with contextlib.suppress(ConnectionError):
                return (
                    self.ask("/readiness")[0] == 200
                    and "vocab_size" in self.ask("/v1/tokenizers")[1]
                )

        eventually(is_ready)

    def complete(self, prompt, max_tokens):
        body = {"model": self.model, "prompt": prompt, "max_tokens": max_tokens}
        status, text = self.ask("/v1/completions", body)
        assert status == 200, text
        return json.loads(text)["choices"][0]

    def train(self, method, **body):
        return self.ask(f"/v1/rl/engine/{method}?selector=engine%3Dtokenspeed", body)


@contextlib.contextmanager
def launch(model, engines, workers=1, urls=None):
    with tempfile.TemporaryDirectory() as directory:
        urls = urls or [worker_url(f"{directory}/{each}-") for each in range(workers)]
        with _bound() as first, _bound() as second:
            port, metrics_port = first.getsockname()[1], second.getsockname()[1]
        command = [
            *(Path(sys.executable).with_name("smg"), "launch"),
            *("--host", "127.0.0.1", "--port", port),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port),
            *("--backend", "tokenspeed", "--worker-urls", *urls, "--model-path", model),
            *("--enable-rl", "--health-check-interval-secs", 1, "--zmq-engine-count", engines),
        ]
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        with subprocess.Popen(list(map(str, command)), env=environment) as process:
            try:
                yield Gateway(str(model), urls[0], port, process.pid, urls)
            finally:
                process.kill()
