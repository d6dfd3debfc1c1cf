"""Stock TokenSpeed and stock vLLM with two ranks each, behind one interface, and their callers."""

import contextlib
import http.client
import json
import random
import re
import threading
import time
from pathlib import Path

from tests.peers import engines as real

CONTROL_SECONDS = 120


def ask(port, path, body=None, timeout=CONTROL_SECONDS):
    """Return the status and the text. The status is None if the caller gave up or was refused."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=timeout)
    with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        connection.request(method, path, data, {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, response.read().decode()
    return None, ""


class Server:
    """It runs under a shell that starts it again when it ends, as a container's would.

    Attributes:
        TOKENS: How many tokens keep it busy for a second or two.
        REST: The seconds between the requests of a light load.
        LONG_REQUESTS: How many it needs, where its ordinary ones are over in a moment.
    """

    def __init__(self):
        self.port = real.free_port(real.PORTS_NEEDED)
        self._running = real.running(real.command(*self._words(), restarts=True), self.port)

    def __enter__(self):
        self.engine = self._running.__enter__()
        return self

    def __exit__(self, *error):
        self._running.__exit__(*error)

    @property
    def supervisor(self):
        pid = self.engine.process.pid
        return int(Path(f"/proc/{pid}/task/{pid}/children").read_text())

    @property
    def pid(self):
        return self.engine.pids()[0]

    def rank(self, number):
        """Return the PID of a rank, by its title."""
        titles = {pid: Path(f"/proc/{pid}/cmdline").read_text() for pid in self.engine.pids()}
        title = re.compile(rf"\w+::(EngineCore|scheduler)\w*_dp{number}\b", re.IGNORECASE)
        (pid,) = (pid for pid, each in titles.items() if title.match(each))
        return pid

    def generate(self, tokens, timeout):
        body = {"model": "smol", "prompt": "Count:", "max_tokens": tokens, "ignore_eos": True}
        return ask(self.port, "/v1/completions", body, timeout)[0] == 200

    @contextlib.contextmanager
    def long_requests(self):
        """Keep requests running, since an outage may begin just when all callers have left."""
        body = json.dumps({"prompt": "Count:", "max_tokens": 4000})
        with contextlib.ExitStack() as stack:
            for _ in range(self.LONG_REQUESTS):
                connection = http.client.HTTPConnection("127.0.0.1", self.port)
                stack.enter_context(contextlib.closing(connection)).request("POST", "/", body)
            yield

    def wait_until_serving(self):
        deadline = time.monotonic() + real.STARTUP_SECONDS
        while not (self.generate(1, CONTROL_SECONDS) and ask(self.control_port, "/")[0]):
            assert time.monotonic() < deadline, "".join(self.engine.log[-40:])
            time.sleep(0.5)

    def _control(self, path, **body):
        status, text = ask(self.control_port, path, body)
        assert status == 200, f"{path}: {status} {text}"


class TokenSpeed(Server):
    TOKENS, REST, LONG_REQUESTS = 150, 2, 4
    # Requests name no rank here, so the wire does not show one that never speaks.
    UNHEARD_RANK = None

    def _words(self):
        self.control_port = self.port + 1
        return (
            *(Path(__file__).with_name("tokenspeed_server.py"), self.port),
            *("--port", self.port + 2, "--rl-control-port", self.control_port),
            *("--data-parallel-size", 2, "--dist-init-addr", f"127.0.0.1:{self.port + 233}"),
        )

    def pause(self, mode):
        self._control("/pause_generation", mode=mode)

    def resume(self):
        self._control("/continue_generation")

    def load(self, version):
        tensors = {"names": ["w"], "dtypes": ["float32"], "shapes": [[1]]}
        self._control("/update_weights_from_distributed", **tensors, weight_version=version)


class Vllm(Server):
    TOKENS, REST, LONG_REQUESTS = 3, 10, 0
    UNHEARD_RANK = 1

    def _words(self):
        self.control_port = self.port
        return "run_vllm.py", "--port", self.port, "--data-parallel-size", 2

    def pause(self, mode):
        self._control(f"/pause?mode={mode}")

    def resume(self):
        self._control("/resume")

    def load(self, version):
        self._control("/collective_rpc", method="reload_weights")
        self._control("/update_weight_version", new_version=version)


@contextlib.contextmanager
def callers(server, count, timeout, rest=0.0, hang_ups=0.0, gate=None):
    """Each sends one request after another, and gives up on it after `timeout` seconds.

    Args:
        rest: The seconds between two requests, at most.
        hang_ups: The share of requests whose caller leaves in the middle of a long answer.
        gate: An event. While it is clear, none sends a new request.
    """
    done, outcomes = threading.Event(), []

    def call(rng):
        while not done.is_set():
            if gate is not None and not gate.wait(0.1):
                continue
            if rng.random() < hang_ups:
                outcomes.append(server.generate(3 * server.TOKENS + 50, rng.uniform(0.05, 1)))
            else:
                outcomes.append(server.generate(server.TOKENS, timeout))
            done.wait(rng.uniform(0, rest) if outcomes[-1] else max(rest, 0.1))

    threads = [threading.Thread(target=call, args=[random.Random(n)]) for n in range(count)]
    for thread in threads:
        thread.start()
    try:
        yield outcomes
    finally:
        done.set()
        for thread in threads:
            thread.join()
