"""Each outage, and healthy load. A scene asserts all but the time. Its docstring names its row."""

import contextlib
import itertools
import os
import signal
import threading
import time
from pathlib import Path
from typing import NamedTuple

from tests.capture.builders import analyse
from tests.peers.outages.servers import Server, callers
from tests.peers.outages.watching import Watch, until
from tests.peers.recorder import stopped

# Enough for each rank to get some, from each of vLLM's two API servers.
CALLERS = 6


class Stage(NamedTuple):
    server: Server
    patience: float
    folder: Path

    def watch(self, name, pid=None):
        return Watch(pid or self.server.pid, self.patience, self.folder / f"{name}.tswire")

    def impatient_callers(self):
        """They give up long before the patience is over, and try again."""
        return callers(self.server, CALLERS, timeout=self.patience / 2)

    @contextlib.contextmanager
    def busy(self, watch):
        """Both ranks are at work."""

        def ranks_heard():
            counts = watch.samples("ts_wire_engine_tokens_total")
            return {each.labels["engine"] for each in counts if each.value} >= {"0", "1"}

        with self.server.long_requests(), self.impatient_callers():
            until(lambda: ranks_heard() and watch.health()[0] == 200, "tokens from both ranks")
            yield


class Seen(NamedTuple):
    """`seconds` count from the outage's start, which is no later than its first request."""

    seconds: float
    text: str
    health: str


def frozen_after_attaching(stage):
    """Rank 1 frozen after attaching"""
    with stage.watch("frozen_after") as watch, stage.busy(watch):
        with stopped(stage.server.rank(1)):
            seen = _see_outage(watch, time.time(), engine=1, state="stalled")
        return _see_recovery(watch, seen)


def frozen_before_attaching(stage):
    """Rank 1 frozen before attaching"""
    with stage.impatient_callers() as outcomes, contextlib.ExitStack() as frozen:
        until(lambda: outcomes, "a first outcome")
        frozen.enter_context(stopped(stage.server.rank(1)))
        with stage.watch("frozen_before") as watch:
            start = time.time()
            with stage.impatient_callers():
                seen = _see_outage(watch, start, stage.server.UNHEARD_RANK, state="stalled")
            remarks = (each["text"] for each in watch.events if each["rule"] == "stopped-process")
            assert f"process {stage.server.rank(1)} " in next(remarks)
            frozen.close()
            return _see_recovery(watch, seen)


def left_paused(stage):
    """A pause that nobody ends"""
    with stage.watch("left_paused") as watch, stage.busy(watch):
        # In the other modes, both frontends keep requests off the wire.
        stage.server.pause("keep")
        seen = _see_outage(watch, time.time(), engine=None, state="stalled", word="pause")
        stage.server.resume()
        return _see_recovery(watch, seen)


def killed(stage, waits_for_restart=True):
    """Rank 1 killed"""
    server = stage.server
    with stage.watch("killed", server.supervisor) as watch:
        with stage.busy(watch):
            before = server.pid
            os.kill(server.rank(1), signal.SIGKILL)
            seen = _see_outage(watch, time.time(), engine=1, state="gone")
        if not waits_for_restart:
            return seen
        # Both engines answer the death of a rank by ending, and the shell starts them again.
        until(lambda: not Path(f"/proc/{before}").exists(), "the server's end")
        assert watch.health()[0] == 503
        server.wait_until_serving()
        return _see_recovery(watch, seen)


def healthy_load(stage, seconds):
    """Healthy load, with pauses, swaps and callers that hang up"""
    server, end, swaps, pauses = stage.server, time.monotonic() + seconds, 0, 0
    gate = threading.Event()
    gate.set()
    with stage.watch("healthy") as watch:
        with callers(server, 2, 120, server.REST, hang_ups=0.25, gate=gate) as outcomes:
            until(watch.tokens, "tokens")
            for mode in itertools.cycle(["keep", "wait", "abort"]):
                if mode != "keep":
                    # TokenSpeed holds a request that comes along with the pause, and its frontend
                    # lets no load pass while one is open. That is a true stall.
                    gate.clear()
                    time.sleep(min(2, seconds / 3))
                server.pause(mode)
                gate.set()
                # Weights that change under a request that was kept would be a true fault.
                if mode != "keep":
                    server.load(f"step-{swaps}")
                swaps, pauses = swaps + (mode != "keep"), pauses + 1
                time.sleep(min(2, seconds / 20))
                server.resume()
                time.sleep(min(10, seconds / 5))
                assert watch.health()[0] == 200, watch.health()
                assert not watch.faults(), watch.faults()
                if time.monotonic() > end and swaps > 1:
                    break
        assert (watch.finish(), watch.faults(), watch.faults("final")) == (0, [], [])
    entries, findings = analyse(stage.folder / "healthy.tswire")
    assert [each for each in findings if each.is_fault] == []
    assert [each.error for each in entries if each.error] == []
    return (
        f"{seconds:.0f} s: {len(entries):,} messages, {sum(outcomes):,} answered "
        f"requests and {outcomes.count(False):,} others, {pauses} pauses, {swaps} swaps"
    )


ALL = frozen_after_attaching, frozen_before_attaching, left_paused, healthy_load, killed


def _see_outage(watch, start, engine, state, word=None):
    def named():
        faults = (each for each in watch.faults() if each["read"] > start)
        faults = (each for each in faults if (word or state) in each["text"])
        return next((each for each in faults if engine in (None, each["engine"])), None)

    fault = until(named, f"a fault of engine {engine}")
    until(lambda: (said := watch.health())[0] == 503 and state in said[1], f"503, {state}")
    return Seen(fault["read"] - start, fault["text"], "200, 503")


def _see_recovery(watch, seen):
    until(lambda: watch.health()[0] == 200, "the recovery")
    until(lambda: watch.faults("cleared"), "the finding's end")
    watch.finish()
    return seen._replace(health=f"{seen.health}, 200")
