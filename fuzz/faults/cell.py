"""One client and its engines, as processes on their hosts."""

import contextlib
import json
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from fuzz.faults.history import RANKS
from fuzz.faults.network import Host, Network

_POLL_SECONDS = 0.1
# Generous, since an engine takes long to start on a busy machine.
PATIENCE_SECONDS = 60.0


@dataclass(frozen=True)
class Setup:
    link: str
    client: str
    engine: str

    def __str__(self) -> str:
        return f"{self.link}-{self.client}-{self.engine}"


SETUPS = [
    Setup(link, client, engine)
    for engine in ("sockets", "endpoint")
    for client in ("threads", "asyncio")
    for link in ("gateway", "internal")
]


class ClientLostError(Exception):
    """The client's process has ended, or has stopped answering."""


class Cell:
    """The gateway link has a host for each rank. The internal link has one for all of them.

    Attributes:
        engines: The pid of the engine that serves on each engine host.
    """

    def __init__(
        self, stack: contextlib.ExitStack, setup: Setup, folder: Path, python: str, seed: str
    ) -> None:
        self.setup, self._folder, self._python = setup, folder, python
        # The processes run in this folder, where they find the harness but no ts_wire.
        (folder / "fuzz").symlink_to(Path(__file__).resolve().parents[1])
        self.network = Network(stack, RANKS if setup.link == "gateway" else 1)
        self._log = stack.enter_context((folder / "log.txt").open("ab"))
        self._stack, self._seed = stack, seed
        self._restarts = self._ended_before = 0
        self._start_client()
        self._launchers = {
            host: self._start(stack, host, "engine", setup.engine, str(index))
            for index, host in enumerate(self.network.engines)
        }
        self.engines = {host: self.start_engine(host) for host in self.network.engines}

    def start_engine(self, host: Host) -> int:
        launcher = self._launchers[host]
        launcher.stdin.write(b"\n")
        return int(launcher.stdout.readline())

    def replace_engine(self, host: Host) -> None:
        kill(self.engines[host])
        self.engines[host] = self.start_engine(host)

    def restart_client(self) -> None:
        self._ended_before += self.tell()["ended"]
        self._client.kill()
        self._client.wait()
        self._restarts += 1
        self._start_client()

    def tell(self, **conditions: object) -> dict[str, Any]:
        """Change the callers' `Conditions`, and return their status."""
        with contextlib.suppress(BrokenPipeError):
            self._client.stdin.write(json.dumps(conditions).encode() + b"\n")
        is_readable = select.select([self._client.stdout], [], [], PATIENCE_SECONDS)[0]
        if not is_readable or not (line := self._client.stdout.readline()):
            raise ClientLostError
        return dict(json.loads(line))

    def wait_until(self, holds: Callable[[dict[str, Any]], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not holds(self.tell()):
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def wait_for_operations(self, count: float) -> None:
        """Wait until so many have ended in all. Callers that hang are left to the next fault."""
        self.wait_until(
            lambda status: self._ended_before + status["ended"] >= count, 10 * PATIENCE_SECONDS
        )

    def is_served_within(self, seconds: float) -> bool:
        """Declare the fault over, and wait until each caller has had a batch with no failure."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        # A dead engine's last words can still arrive, and callers must not reset before them.
        while any(map(self.network.has_orphans, self.engines)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        now = time.monotonic()
        self.tell(calm_since=now)
        return self.wait_until(lambda status: status["served_since"] > now, seconds)

    def recover(self, unaided_seconds: float) -> Literal["unaided", "restart", "never"]:
        """Do as an operator would: wait a while, and then restart the engines."""
        if self.is_served_within(unaided_seconds):
            return "unaided"
        for _ in range(2):
            self.tell(calm_since=None)
            for host in self.engines:
                self.replace_engine(host)
            if self.is_served_within(PATIENCE_SECONDS / 2):
                return "restart"
        return "never"

    def close_client(self) -> bool:
        """Let the callers finish and the client close. Return whether its process ended well."""
        self._client.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._client.wait(PATIENCE_SECONDS)
        return bool(self._client.returncode == 0)

    def _start_client(self) -> None:
        words = self.setup.client, self.setup.engine, self._seed, str(self._restarts)
        self._client = self._start(self._stack, self.network.client, "client", *words)
        self._stack.callback(self._client.kill)

    def _start(self, stack: contextlib.ExitStack, host: Host, module: str, *words: str) -> Any:
        """Both programs end when their input does, so they never outlive the harness."""
        command = [self._python, "-m", f"fuzz.faults.{module}", self.setup.link, *words]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        return stack.enter_context(host.start(*command, cwd=self._folder, bufsize=0, **pipes))


def kill(pid: int) -> None:
    """Kill an engine, and wait until it is dead."""
    process = os.pidfd_open(pid)
    os.kill(pid, signal.SIGKILL)
    select.select([process], [], [])
    os.close(process)
