"""The client's process. It takes the nemesis's orders as lines of JSON, and answers each one."""

import asyncio
import contextlib
import faulthandler
import json
import os
import random
import sys
import threading
import time
import warnings
from typing import Any

import ts_wire as w
from fuzz.faults.checker import GRACE_SECONDS
from fuzz.faults.history import RANKS, Journal
from fuzz.faults.network import address_of
from fuzz.faults.swapper import Swapper
from fuzz.faults.waits import Awaiting, Blocking, Interrupter
from fuzz.faults.workload import HABITS, Caller, Conditions
from ts_wire.transport import AsyncClient, CallError, Client, LayoutWarning

# A serial travels as a token id, so it has to stay below 2**31.
_SERIALS_OF_A_FRONTEND = 5_000_000


class Program:
    def __init__(self, link: str, seed: str, journal: Journal, may_get_old_replies: bool) -> None:
        self._link, self._seed, self._journal = link, seed, journal
        self._may_get_old_replies = may_get_old_replies
        self._conditions = Conditions()
        self._interrupter = Interrupter(
            lambda: self._conditions.is_interrupting, random.Random(seed)
        )
        self._callers: list[Caller | Swapper] = []

    def run_threads(self) -> None:
        """Only the main thread gets signals, so it is one of the callers."""
        with self._bind(Client) as client:
            first, *others = self._begin(client, Blocking(self._interrupter))
            threads = [threading.Thread(target=_run_through, args=[each]) for each in others]
            for thread in threads:
                thread.start()
            _run_through(first)
            for thread in threads:
                thread.join()

    async def run_tasks(self) -> None:
        async with self._bind(AsyncClient) as client:
            callers = self._begin(client, Awaiting(self._interrupter))
            await asyncio.gather(*(caller.run() for caller in callers))

    def _bind(self, cls: type[Client | AsyncClient]) -> Any:
        input, output = address_of("input"), address_of("output")
        if self._link == "internal":
            return cls.internal(input=input, output=output, engines=RANKS)
        handshake = address_of("handshake")
        return cls.gateway(handshake=handshake, input=input, output=output, engines=RANKS)

    def _begin(
        self, client: Client | AsyncClient, waits: Blocking | Awaiting
    ) -> list[Caller | Swapper]:
        for number, habit in enumerate(HABITS):
            chance = random.Random(f"{self._seed} {number}")
            self._callers.append(
                Caller(client, self._link, habit, waits, self._conditions, self._journal, chance)
            )
        self._callers.append(Swapper(client, waits, self._conditions, self._journal))
        threading.Thread(target=self._take_orders, daemon=True).start()
        if self._may_get_old_replies:
            self._outwait_old_replies(client)
        return self._callers

    def _outwait_old_replies(self, client: Client | AsyncClient) -> None:
        """Do what docs/control.md tells a frontend that takes over from another."""

        def ask() -> None:
            for _ in range(2):
                with contextlib.suppress(CallError):
                    client.submit(w.IsSleepingReqInput(), timeout=GRACE_SECONDS).wait()

        # An `AsyncClient` can be waited for in any thread but its own.
        asking = threading.Thread(target=ask)
        asking.start()
        asking.join()

    def _take_orders(self) -> None:
        callers = self._callers
        for line in sys.stdin:
            vars(self._conditions).update(json.loads(line))
            self._journal.flush()
            status = {
                "ended": self._journal.ended,
                "served_since": min(caller.served_since for caller in callers),
                "doomed_submitted": all(caller.doomed_submitted for caller in callers),
                "doomed_ended": all(caller.doomed_ended for caller in callers),
            }
            print(json.dumps(status), flush=True)
        self._conditions.is_over, self._conditions.is_doomed = True, False
        time.sleep(2 * GRACE_SECONDS)
        # The process should have ended by now. Say where it hangs, and what is still open.
        faulthandler.dump_traceback()
        self._journal.close()
        os._exit(1)


def _run_through(caller: Caller | Swapper) -> None:
    with contextlib.suppress(StopIteration):
        caller.run().send(None)


def main(link: str, client_kind: str, engine_kind: str, seed: str, restarts: str) -> None:
    faulthandler.enable()
    warnings.simplefilter("ignore", LayoutWarning)
    with open(f"attempts-{restarts}.jsonl", "w", encoding="utf-8") as file:
        journal = Journal(file, 1 + int(restarts) * _SERIALS_OF_A_FRONTEND)
        program = Program(link, seed, journal, (link, engine_kind) == ("internal", "sockets"))
        if client_kind == "threads":
            program.run_threads()
        else:
            asyncio.run(program.run_tasks())


if __name__ == "__main__":
    main(*sys.argv[1:])
