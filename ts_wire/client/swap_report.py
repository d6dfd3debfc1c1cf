"""What a weight swap that failed says about each engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, final

from ts_wire.protocol.errors import CallError
from ts_wire.text import counted

Step: TypeAlias = Literal["pause", "load", "broadcast", "verify", "resume"]
Weights: TypeAlias = Literal["old", "new", "partial", "refused", "unknown"]

_ENGINES_NAMED = 8
_LONGEST_MESSAGE = 300
_HOLDINGS = {
    "old": "old weights",
    "new": "new weights",
    "partial": "part of the new weights",
    "refused": "refused the new weights",
    "unknown": "unknown weights",
}


@final
@dataclass(frozen=True, slots=True)
class EngineStatus:
    """Where a failed swap has left one engine.

    Attributes:
        engine: Its index or its worker's name; None on the internal link, whose ranks have none.
        weights: `partial` means some of several loads. An engine that has `refused` holds the old
            weights, unless it failed midway or is a worker of several ranks, some of which loaded.
        is_paused: Whether it is known to be paused.
        message: What went wrong with it, or "".
    """

    engine: int | str | None
    weights: Weights
    is_paused: bool
    message: str = ""


class SwapError(CallError):
    """A weight swap failed, and has left the fleet paused. Swapping again repairs it.

    Attributes:
        step: The one that failed.
        fleet: What each engine holds.
    """

    step: Step = "pause"
    fleet: Sequence[EngineStatus] = ()


def swap_error(step: Step, reason: str, fleet: Sequence[EngineStatus]) -> SwapError:
    alike: dict[tuple[Weights, bool, str], list[int | str | None]] = {}
    for each in fleet:
        alike.setdefault((each.weights, each.is_paused, each.message), []).append(each.engine)
    lines = [f"the weight swap failed at the {step} step, and the fleet was not resumed: {reason}"]
    for (weights, is_paused, message), engines in list(alike.items())[: 2 * _ENGINES_NAMED]:
        said = f" ({message[:_LONGEST_MESSAGE]!r})" if message else ""
        pause = "paused" if is_paused else "perhaps not paused"
        lines.append(f"  {_named(engines)}: {_HOLDINGS[weights]}, {pause}{said}")
    if len(alike) > 2 * _ENGINES_NAMED:
        lines.append("  ... and more: see this error's `fleet`")
    error = SwapError("\n".join(lines))
    error.step, error.fleet = step, fleet
    return error


def _named(engines: Sequence[int | str | None]) -> str:
    if None in engines:
        return counted(len(engines), "rank")
    names = [f"engine {each}" if isinstance(each, int) else str(each) for each in engines]
    rest = len(names) - _ENGINES_NAMED
    return ", ".join(names[:_ENGINES_NAMED]) + (f" and {rest:,} more" if rest > 0 else "")
