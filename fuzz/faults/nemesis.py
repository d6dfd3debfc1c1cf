"""The faults. A seed fixes their order, targets and lengths, but not what is in flight."""

import contextlib
import os
import random
import signal
import subprocess
import time
from collections.abc import Callable, Collection, Iterator

from fuzz.faults.cell import PATIENCE_SECONDS, Cell, kill
from fuzz.faults.engine import SLOW_CALL_SECONDS, STEP_SECONDS
from fuzz.faults.history import LABEL_PREFIX, Strike
from fuzz.faults.network import CLIENT_IP, PORTS

# What a stray connection says, as `printf` takes it.
_STRAYS = {
    "a metrics scraper": r"GET /metrics HTTP/1.1\r\nHost: engine\r\nUser-Agent: Prometheus/2.53\r\n"
    r"Accept: text/plain;version=0.0.4\r\nAccept-Encoding: gzip\r\n\r\n",
    "a port scanner": "",
    "half a greeting": r"\xff\x00\x00\x00\x00\x00\x00\x00\x01\x7f\x03",
}


class Fault:
    """One strike, on one engine's host. Each method is a fault, which has healed on return."""

    def __init__(self, cell: Cell, strike: Strike, chance: random.Random) -> None:
        self._cell, self._network, self._strike, self._chance = cell, cell.network, strike, chance
        self._host = chance.choice(cell.network.engines)
        self._engine = cell.engines[self._host]
        self._seconds = chance.uniform(0.1, 0.8)
        strike.detail = f"{self._host.ip}, {self._seconds:.2f} s"

    def drop(self) -> None:
        """Lose some of the packets."""
        with self._network.dropping(f"numgen inc mod {self._chance.choice([3, 7, 19])} 0"):
            time.sleep(self._seconds)

    def delay(self) -> None:
        """Hold packets in a queue, on their way to the engine or to the client."""
        host = self._chance.choice([self._host, self._network.client])
        with self._network.delaying(host, self._chance.choice([100, 300, 1000])):
            time.sleep(self._seconds)

    def cut(self) -> None:
        """Lose all packets of a host, of one direction or of one socket."""
        with self._cut():
            time.sleep(self._seconds)

    def stop(self) -> None:
        """Freeze the engine's process."""
        os.kill(self._engine, signal.SIGSTOP)
        time.sleep(self._seconds)
        os.kill(self._engine, signal.SIGCONT)

    def stray(self) -> None:
        """Hold connections of programs that are no engines open on each of the client's ports."""
        who = self._note(self._chance.choice(list(_STRAYS)))
        script = 'exec 3<>"/dev/tcp/$0/$1" && printf "$2" >&3 && exec cat <&3'
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        strays = [
            self._network.router.start(
                "bash", "-c", script, CLIENT_IP, str(port), _STRAYS[who], **pipes
            )
            for port in PORTS.values()
        ]
        time.sleep(self._seconds)
        for stray in strays:
            stray.kill()
            self._strike.overheard += stray.communicate()[0].count(LABEL_PREFIX.encode())

    def interrupt(self) -> None:
        """Raise `KeyboardInterrupt` inside the client's methods, and cancel tasks that wait."""
        self._cell.tell(is_interrupting=True)
        time.sleep(2 * self._seconds)
        self._cell.tell(is_interrupting=False)

    def reset(self) -> None:
        """Reset some of the engine's connections."""
        connections = self._network.connections(self._host)
        # Drawn apart, so that later choices do not depend on how many connections there were.
        chance = random.Random(self._chance.random())
        for connection in chance.sample(connections, min(chance.randint(1, 3), len(connections))):
            at_client = chance.random() < 0.5
            self._note(f"{connection.role} at the {'client' if at_client else 'engine'}")
            self._network.reset(self._host, connection, at_client=at_client)

    def cut_and_reset(self) -> None:
        """Reset connections that hold undelivered data. The other end may never hear of it."""
        with self._cut():
            time.sleep(self._seconds / 4)
            self.reset()

    def lose_outputs(self) -> None:
        """Lose a few steps' outputs and no more, so that streams go on after a hole."""
        outputs = [each for each in self._network.connections(self._host) if each.role == "output"]
        with self._network.dropping(f"ip saddr {self._host.ip} tcp dport {PORTS['output']}"):
            time.sleep(2 * STEP_SECONDS)
            for connection in outputs:
                self._network.reset(self._host, connection, at_client=False)

    def reset_during_load(self) -> None:
        """Reset all connections while the engine is busy with a call that it will answer later."""
        os.kill(self._engine, signal.SIGUSR1)
        time.sleep(SLOW_CALL_SECONDS / 4)
        self._network.reset_all(self._host)
        time.sleep(SLOW_CALL_SECONDS)

    def kill(self) -> None:
        """Kill the engine, or let it exit, and start another after a while."""
        os.kill(self._engine, self._chance.choice([signal.SIGKILL, signal.SIGTERM]))
        time.sleep(self._seconds)
        self._cell.replace_engine(self._host)

    def cut_and_kill(self) -> None:
        """Replace the engine behind a cut, so that its last words arrive after its death."""
        with self._cut():
            time.sleep(self._seconds / 2)
            self._cell.replace_engine(self._host)
            time.sleep(self._seconds / 2)

    def replace(self) -> None:
        """Start the engine's successor while it still runs."""
        self._cell.engines[self._host] = self._cell.start_engine(self._host)
        time.sleep(self._seconds)
        kill(self._engine)

    def restart_frontend(self) -> None:
        """Kill the client, and start another while the engine still works on one of its calls."""
        os.kill(self._engine, signal.SIGUSR1)
        time.sleep(SLOW_CALL_SECONDS / 4)
        # Frozen, it is still inside that call when the new client has started.
        os.kill(self._engine, signal.SIGSTOP)
        self._cell.restart_client()
        self._cell.tell()
        os.kill(self._engine, signal.SIGCONT)

    def crash(self) -> None:
        """Kill every engine under operations whose timeouts are too long to help."""
        for engine in self._cell.engines.values():
            os.kill(engine, signal.SIGSTOP)
        with self._dooming():
            for engine in self._cell.engines.values():
                kill(engine)
        for host in self._cell.engines:
            self._cell.replace_engine(host)

    def vanish(self) -> None:
        """Cut every host off until such operations have ended, which takes half a minute."""
        with self._network.dropping("meta l4proto tcp"), self._dooming():
            pass

    @contextlib.contextmanager
    def _dooming(self) -> Iterator[None]:
        self._cell.tell(is_doomed=True)
        self._cell.wait_until(lambda status: status["doomed_submitted"], PATIENCE_SECONDS)
        yield
        self._cell.wait_until(lambda status: status["doomed_ended"], PATIENCE_SECONDS)
        self._cell.tell(is_doomed=False)

    def _cut(self) -> contextlib.AbstractContextManager[None]:
        sent, received = f"ip saddr {self._host.ip}", f"ip daddr {self._host.ip}"
        cuts = {"both ways": [sent, received], "from the engine": [sent], "to it": [received]}
        for role in "input", "output":
            port = PORTS[role]
            cuts[role] = [f"{sent} tcp dport {port}", f"{received} tcp sport {port}"]
        name = self._chance.choice(list(cuts))
        self._note(f"cut {name}")
        return self._network.dropping(*cuts[name])

    def _note(self, detail: str) -> str:
        self._strike.detail += f", {detail}"
        return detail


HARMLESS = [Fault.drop, Fault.delay, Fault.cut, Fault.stop, Fault.stray, Fault.interrupt]
# Each with how often it comes in a round. Those that lose data are the most telling.
HARMFUL = {
    Fault.reset: 2,
    Fault.cut_and_reset: 2,
    Fault.lose_outputs: 1,
    Fault.reset_during_load: 1,
    Fault.kill: 1,
    Fault.cut_and_kill: 1,
    Fault.replace: 1,
    Fault.restart_frontend: 1,
    Fault.crash: 1,
}
FAULTS: dict[str, Callable[[Fault], None]] = {
    fault.__name__: fault for fault in [*HARMLESS, *HARMFUL, Fault.vanish]
}
_ROUNDS_BETWEEN_VANISHINGS = 3


def plan(names: Collection[str], chance: random.Random) -> Iterator[str]:
    """Yield faults without end, in shuffled rounds.

    Each kind comes once before any comes twice, and the harmless ones first: until a harmful one
    has struck, the checker can tell that a failure was needless.
    """
    harmless = [fault.__name__ for fault in HARMLESS]
    harmful = [fault.__name__ for fault, count in HARMFUL.items() for _ in range(count)]
    rounds = [harmless, list(dict.fromkeys(harmful))]
    while True:
        for each in rounds:
            yield from (name for name in chance.sample(each, len(each)) if name in names)
        rounds = [*[harmless + harmful] * _ROUNDS_BETWEEN_VANISHINGS, ["vanish"]]
