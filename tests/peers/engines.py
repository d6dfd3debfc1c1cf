"""Starts the real engines of the shared material, on a CPU, and ends all their children.

TS_WIRE_ENGINES names the virtual environment that holds them; .ci/run makes it.
"""

import contextlib
import json
import os
import queue
import random
import socket
import subprocess
import threading
from pathlib import Path

from tests.support import ROOT

SCRIPTS = ROOT.parent / "shared" / "engines"
PYTHON = Path(os.environ.get("TS_WIRE_ENGINES", ROOT / "build/engines")) / "bin" / "python"
ENVIRONMENT = os.environ | {
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": str(ROOT),
}
STARTUP_SECONDS = 600
MAX_MODEL_LEN = 4096
# The engine opens several ports above the one that it is given.
PORTS_NEEDED = 250


def free_port(count=1):
    """Return the first of `count` free ports, below those that the kernel hands out itself."""
    while True:
        first = random.SystemRandom().randrange(10_000, 19_000)
        with contextlib.suppress(OSError):
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
            return first


class Engine:
    """A running engine.

    Attributes:
        port: What it was given as `--port`.
        log: Its output so far, by line.
    """

    def __init__(self, process, port):
        self.process, self.port, self.log = process, port, []
        self._lines = queue.SimpleQueue()
        self.reader = threading.Thread(target=self._read)
        self.reader.start()

    def expect(self, prefix):
        """Wait for the next line that starts with `prefix`, and return the rest of it."""
        while (line := self._lines.get(timeout=STARTUP_SECONDS)) is not None:
            if line.startswith(prefix):
                return line.removeprefix(prefix).strip()
        raise AssertionError(f"the engine ended before {prefix}:\n" + "".join(self.log[-40:]))

    def addresses(self):
        """In the mode `schedulers`: the `input` and `output` to bind. `READY` follows."""
        return json.loads(self.expect("ADDRESSES"))

    def generate(self, tokens, prompt):
        """In the mode `serve`: start a request. `RESULT` follows when it ends."""
        print(tokens, prompt, file=self.process.stdin, flush=True)

    def pids(self):
        """Return the engine's own process, then all that it has started."""
        found = [self.process.pid]
        for pid in found:
            for children in Path(f"/proc/{pid}/task").glob("*/children"):
                with contextlib.suppress(OSError):
                    found += map(int, children.read_text().split())
        return found[2:]  # after unshare and the shell

    def _read(self):
        for line in self.process.stdout:
            self.log.append(line)
            self._lines.put(line)
        self._lines.put(None)


def command(script, *words, restarts=False):
    """In a process namespace of its own, every child ends when the command is killed."""
    alone = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    # The first process of a namespace ignores signals from within, so the engine comes second.
    first = ["sh", "-c", 'while :; do "$@"; done' if restarts else '"$@"; exit', "-"]
    return list(map(str, [*alone, *first, PYTHON, SCRIPTS / script, *words]))


@contextlib.contextmanager
def tokenspeed(mode, *flags, ranks=1, script="run_tokenspeed.py"):
    """Run TokenSpeed in the mode `schedulers`, `headless` or `serve`."""
    port = free_port(PORTS_NEEDED)
    if ranks > 1:
        flags += ("--data-parallel-size", ranks, "--dist-init-addr", f"127.0.0.1:{port + 233}")
    with running(command(script, mode, "--port", port, *flags), port) as engine:
        yield engine


@contextlib.contextmanager
def vllm(*flags):
    """Run `vllm serve` of the model `smol`."""
    port = free_port(PORTS_NEEDED)
    with running(command("run_vllm.py", "--port", port, *flags), port) as engine:
        yield engine


@contextlib.contextmanager
def example(*flags):
    """Run `examples/engine.py`, and wait for its model."""
    with running([PYTHON, ROOT / "examples/engine.py", *flags], None) as engine:
        engine.expect("the model is loaded")
        yield engine


@contextlib.contextmanager
def running(words, port):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(words, env=ENVIRONMENT, text=True, errors="replace", **pipes) as process:
        engine = Engine(process, port)
        try:
            yield engine
        finally:
            process.kill()
            engine.reader.join()
