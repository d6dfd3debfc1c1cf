"""Times rivals side by side, so that the machine's moods cancel out of their ratios."""

import statistics
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from operator import truediv


def _nothing() -> None:
    pass


@dataclass(frozen=True)
class Rival:
    """`run` is timed; `prepare` runs just before it, untimed."""

    run: Callable[[], object]
    prepare: Callable[[], object] = _nothing


@dataclass(frozen=True)
class Timing:
    seconds: float
    ratio: float


def race(rivals: Mapping[str, Rival], rounds: int) -> dict[str, Timing]:
    """Return each rival's median time, and the median of its ratios to the first in each round."""
    names = list(rivals)
    times: dict[str, list[int]] = {name: [] for name in names}
    for number in range(-1, rounds):  # the first round only warms up
        for name in names if number % 2 else reversed(names):
            rivals[name].prepare()
            start = time.thread_time_ns()
            rivals[name].run()
            times[name].append(time.thread_time_ns() - start)
    baseline = times[names[0]][1:]
    return {
        name: Timing(
            statistics.median(taken) / 1e9,
            statistics.median(ours / theirs for ours, theirs in zip(taken, baseline, strict=True)),
        )
        for name, (_, *taken) in times.items()
    }


async def take_turns(*rivals: Callable[[], Awaitable[float]], rounds: int) -> list[str]:
    """Race a baseline, perhaps a floor, and ts_wire, each of which times itself.

    Return the times of the first and the last, the last's ratio to the first, and the floor's.
    """
    times: list[list[float]] = [[] for _ in rivals]
    for number in range(-1, rounds):  # the first round only warms up
        for rival, taken in list(zip(rivals, times, strict=True))[:: 1 if number % 2 else -1]:
            seconds = await rival()
            taken += [seconds] if number >= 0 else []
    baseline, *floors, ours = times
    ratios = [statistics.median(map(truediv, taken, baseline)) for taken in (ours, *floors)]
    medians = [duration(statistics.median(taken)) for taken in (baseline, ours)]
    return [*medians, *(f"{ratio:.2f}" for ratio in ratios), *([] if floors else [""])]


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    widths = [max(len(row[column]) for row in [header, *rows]) for column in range(len(header))]
    print(f"\n{title}\n")
    for row in [header, ["-" * width for width in widths], *rows]:
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print(f"| {' | '.join(cells)} |", flush=True)


def duration(seconds: float) -> str:
    if seconds < 1e-6:
        return f"{seconds * 1e9:.0f} ns"
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"
