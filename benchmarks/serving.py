"""What a frontend spends on a token, a job and a call, with our clients and with pyzmq and msgspec.

python -m benchmarks.serving [--quick] [--more] [WORDS OF A WORKLOAD'S NAME]

The time is the CPU time of the whole frontend process, ZMQ's threads and ours included. The rivals
take turns, and the ratio is the median of those of each round. `floors` explains the last column.
"""

import argparse
import asyncio
import contextlib
import gc
import random
import time
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import uvloop

from benchmarks.calls import round_trip
from benchmarks.floors import READING, Floor
from benchmarks.frontends import Bare, Ours, Pace, new_rids
from benchmarks.scripted_engine import VOCABULARY, Script, ScriptedEngine, scripted_engine
from benchmarks.timing import print_table, take_turns

Frontend: TypeAlias = Bare | Ours

_PROMPT_TOKENS = 512
_SCRIPT = Script(jobs=256, steps=40)


@dataclass(frozen=True)
class Workload:
    """`reading` names a method of the frontends."""

    reading: str
    script: Script = _SCRIPT
    times_submitting: bool = False
    times_building: bool = True
    is_gateway: bool = True
    uses_uvloop: bool = False


_UNPACED = replace(_SCRIPT, waits_for_reader=False)
_RESULTS, _ROWS = Workload("results_by_task", _UNPACED), Workload("rows_by_task")
_JOBS = Workload("results_by_task", Script(jobs=256, steps=1, pause=0), times_submitting=True)
WORKLOADS = {
    "A token of a whole result, by task": _RESULTS,
    "A token of a whole result, by thread": Workload("results_by_thread", _UNPACED),
    "A token of a whole step, by task": Workload("steps_by_task"),
    "A token of a whole step, by thread": Workload("steps_by_thread"),
    "A token through async for": _ROWS,
    "A token through async for, on uvloop": replace(_ROWS, uses_uvloop=True),
    "A thread for each stream, beside queue.Queue": Workload("rows_by_thread"),
    "A thread for each stream, beside queue.SimpleQueue": Workload("rows_by_simple_queue"),
    "Submitting a job of 512 ids": _JOBS,
}
MORE = {
    "A token of a whole result of 400": replace(
        _RESULTS, script=replace(_UNPACED, steps=400, pause=0.002)
    ),
    "A token of a whole result, on the internal link": replace(_RESULTS, is_gateway=False),
    "A token through async for, on the internal link": replace(_ROWS, is_gateway=False),
    "A token through async for, with log probabilities": replace(
        _ROWS, script=replace(_SCRIPT, with_logprobs=True)
    ),
    "A token through async for, of 4,096 streams": replace(_ROWS, script=Script(4096, 10)),
    "Submitting a job that is built": replace(_JOBS, times_building=False),
    "Submitting a job, on the internal link": replace(_JOBS, is_gateway=False),
}


async def one_round(frontend: Frontend, engine: ScriptedEngine, workload: Workload) -> float:
    """Return the seconds for one job, or for one token."""
    script, rids = workload.script, new_rids(workload.script.jobs)
    length = _PROMPT_TOKENS if workload.times_submitting else 8
    prompts = [[n % VOCABULARY for n in array("I", random.randbytes(4 * length))] for _ in rids]
    jobs: Iterable[object] = map(frontend.build, rids, prompts)
    if not workload.times_building:
        jobs = list(jobs)
    engine.expect(script)
    # Or else whoever allocates first would pay for the collector's look at the prompts.
    gc.collect(1)
    started = time.process_time()
    for job in jobs:
        frontend.submit(job)
    engine.wait_for_jobs()
    submitting = time.process_time() - started

    def start() -> None:
        nonlocal started
        engine.start_steps()
        started = time.process_time()

    tokens = await getattr(frontend, workload.reading)(Pace(start, engine.note_step_read))
    reading = time.process_time() - started
    frontend.jobs.clear()
    assert tokens == script.jobs * script.steps
    return submitting / script.jobs if workload.times_submitting else reading / int(tokens)


async def race(workload: Workload, rounds: int) -> list[str]:
    has_floor = workload.is_gateway and (workload.times_submitting or workload.reading == READING)
    async with contextlib.AsyncExitStack() as stack:
        rivals = []
        for make in (Bare, Floor, Ours) if has_floor else (Bare, Ours):
            frontend: Frontend = make(workload.is_gateway, not workload.reading.endswith("task"))
            stack.push_async_callback(frontend.close)
            engine = stack.enter_context(scripted_engine(frontend.addresses, workload.is_gateway))
            await frontend.wait_ready()
            rivals.append(partial(one_round, frontend, engine, workload))
        return await take_turns(*rivals, rounds=rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the workloads with these in their names")
    parser.add_argument("--quick", action="store_true", help="few rounds, for a smoke test")
    parser.add_argument("--more", action="store_true", help="run variants of the workloads instead")
    arguments = parser.parse_args()
    rounds, rows = 3 if arguments.quick else 7, []

    def is_wanted(name: str) -> bool:
        return all(word in name for word in arguments.words)

    for name, workload in (MORE if arguments.more else WORKLOADS).items():
        if is_wanted(name):
            run = uvloop.run if workload.uses_uvloop else asyncio.run
            times = 3 * rounds if workload.times_submitting else rounds
            rows.append([name, *run(race(workload, times))])
    name = "A control round trip" + (", on the internal link" if arguments.more else "")
    if is_wanted(name):
        rows.append([name, *asyncio.run(round_trip(not arguments.more, 7 * rounds))])
    print_table("CPU time", ["Workload", "pyzmq and msgspec", "ts_wire", "Ratio", "Floor"], rows)


if __name__ == "__main__":
    main()
