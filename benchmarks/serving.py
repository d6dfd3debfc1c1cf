"""What a server spends on a token and on a job, with our clients and with pyzmq and msgspec.

python -m benchmarks.serving [--quick] [WORDS OF A WORKLOAD'S NAME]

The time is the CPU time of the whole frontend process, ZMQ's threads and ours included. The rivals
take turns, and the ratio is the median of those of each round.
"""

import argparse
import asyncio
import contextlib
import random
import statistics
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypeAlias

import uvloop

from benchmarks.frontends import Bare, Ours, new_rids
from benchmarks.scripted_engine import VOCABULARY, Script, ScriptedEngine, scripted_engine
from benchmarks.timing import duration, print_table

Frontend: TypeAlias = Bare | Ours

_PROMPT_TOKENS = 512


@dataclass(frozen=True)
class Workload:
    script: Script
    times_submitting: bool = False
    times_building: bool = True
    is_gateway: bool = True
    is_threaded: bool = False
    uses_uvloop: bool = False


_TOKENS = Workload(Script(jobs=256, steps=40))
_JOBS = Workload(Script(jobs=256, steps=1, pause=0), times_submitting=True)
WORKLOADS = {
    "A token: AsyncClient, 256 streams": _TOKENS,
    "A token: uvloop": replace(_TOKENS, uses_uvloop=True),
    "A token: the internal link": replace(_TOKENS, is_gateway=False),
    "A token: log probabilities": Workload(replace(_TOKENS.script, with_logprobs=True)),
    "A token: 4,096 streams": Workload(Script(jobs=4096, steps=10)),
    "A token: Client, a thread for each stream": replace(_TOKENS, is_threaded=True),
    "A job of 512 ids: AsyncClient": _JOBS,
    "A job of 512 ids: built beforehand": replace(_JOBS, times_building=False),
    "A job of 512 ids: Client": replace(_JOBS, is_threaded=True),
    "A job of 512 ids: the internal link": replace(_JOBS, is_gateway=False),
}


async def one_round(frontend: Frontend, engine: ScriptedEngine, workload: Workload) -> float:
    """Return the seconds for one job, or for one token."""
    script, rids = workload.script, new_rids(workload.script.jobs)
    length = _PROMPT_TOKENS if workload.times_submitting else 8
    prompts = [random.choices(range(VOCABULARY), k=length) for _ in rids]
    jobs: Iterable[object] = map(frontend.build, rids, prompts)
    if not workload.times_building:
        jobs = list(jobs)
    engine.expect(script)
    started = time.process_time()
    for job in jobs:
        frontend.submit(job)
    engine.wait_for_jobs()
    submitting = time.process_time() - started

    def start() -> None:
        nonlocal started
        engine.start_steps()
        started = time.process_time()

    tokens = await frontend.read(start, engine.note_step_read)
    reading = time.process_time() - started
    assert tokens == script.jobs * script.steps
    return submitting / script.jobs if workload.times_submitting else reading / tokens


async def race(workload: Workload, rounds: int) -> list[str]:
    async with contextlib.AsyncExitStack() as stack:
        engines: dict[Frontend, ScriptedEngine] = {}
        for make in Bare, Ours:
            frontend: Frontend = make(workload.is_gateway, workload.is_threaded)
            stack.push_async_callback(frontend.close)
            engine = scripted_engine(frontend.addresses, workload.is_gateway)
            engines[frontend] = stack.enter_context(engine)
            await frontend.wait_ready()
        times: dict[Frontend, list[float]] = {frontend: [] for frontend in engines}
        for number in range(1 + rounds):
            for frontend in engines if number % 2 else reversed(engines):
                times[frontend].append(await one_round(frontend, engines[frontend], workload))
    # The first round only warms up.
    bare, ours = (taken[1:] for taken in times.values())
    ratio = statistics.median(mine / theirs for mine, theirs in zip(ours, bare, strict=True))
    return [*(duration(statistics.median(taken)) for taken in (bare, ours)), f"{ratio:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the workloads with these in their names")
    parser.add_argument("--quick", action="store_true", help="few rounds, for a smoke test")
    arguments = parser.parse_args()
    rows = []
    for name, workload in WORKLOADS.items():
        if all(word in name for word in arguments.words):
            rounds = 1 if arguments.quick else 21 if workload.times_submitting else 9
            run = uvloop.run if workload.uses_uvloop else asyncio.run
            rows.append([name, *run(race(workload, rounds))])
    print_table("CPU time", ["Workload", "pyzmq and msgspec", "ts_wire", "Ratio"], rows)


if __name__ == "__main__":
    main()
