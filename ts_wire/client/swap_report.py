"""What each engine said to a step of a weight swap, and the error of a swap that failed."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, cast, final

from ts_wire.client.session.results import CallResult
from ts_wire.messages.control_families import ControlOutput
from ts_wire.protocol.errors import CallError, EngineDeadError, UnsupportedError
from ts_wire.text import counted

Step: TypeAlias = Literal["group", "pause", "load", "broadcast", "verify", "resume"]
Weights: TypeAlias = Literal["old", "new", "partial", "refused", "unknown"]
Engine: TypeAlias = int | str | None
Ending: TypeAlias = CallResult[Any] | CallError
# A silent engine may have carried the call out. Where it was unsent or unsupported, none has.
Verdict: TypeAlias = Literal["yes", "no", "unsupported", "unsent", "silent"]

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
        weights: `old` if this swap has loaded nothing into it, `new` if all loads, `partial` if
            some. One that has `refused` the first load holds the old weights, unless it failed
            midway or is a worker of several ranks, some of which loaded. Else `unknown`.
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


class Answer(NamedTuple):
    """What one engine said to a call, or why it said nothing."""

    engine: Engine
    verdict: Verdict
    message: str
    is_gone: bool = False

    def status(self, weights: Weights, *, is_paused: bool) -> EngineStatus:
        message = "" if self.verdict == "yes" else self.message
        return EngineStatus(self.engine, weights, is_paused and not self.is_gone, message)


def answers_in(ending: Ending, expected: Iterable[Engine]) -> list[Answer]:
    """Return an answer for each engine that the call went to, and for each other one `expected`."""
    answers = []
    for engine, reply in zip(ending.engines, ending.replies, strict=True):
        success, message = cast(ControlOutput, reply).outcome()
        answers.append(Answer(engine, "yes" if success else "no", message))
    if isinstance(ending, CallResult):
        return answers
    for engine, error in ending.failures.items():
        is_gone = isinstance(error, EngineDeadError)
        answers.append(Answer(engine, _verdict(error), str(error), is_gone))
    unheard = Counter(list(expected)) - Counter(each.engine for each in answers)
    return answers + [Answer(engine, _verdict(ending), "") for engine in unheard.elements()]


def _verdict(error: CallError) -> Verdict:
    if isinstance(error, UnsupportedError):
        return "unsupported"
    return "silent" if error.was_sent else "unsent"


def swap_error(
    step: Step, reason: str, fleet: Sequence[EngineStatus], ending: Ending | None = None
) -> SwapError:
    """`ending` is that of the call at which the swap stopped."""
    alike: dict[tuple[Weights, bool, str], list[int | str | None]] = {}
    for each in fleet:
        alike.setdefault((each.weights, each.is_paused, each.message), []).append(each.engine)
    lines = [f"the weight swap failed at the {step} step, and the fleet was not resumed: {reason}"]
    if step == "group":
        lines = [f"the weight group could not be made, so nothing was loaded: {reason}"]
    for (weights, is_paused, message), engines in list(alike.items())[: 2 * _ENGINES_NAMED]:
        said = f" ({message[:_LONGEST_MESSAGE]!r})" if message else ""
        pause = "paused" if is_paused else "perhaps not paused"
        state = _HOLDINGS[weights] if step == "group" else f"{_HOLDINGS[weights]}, {pause}"
        lines.append(f"  {named(engines)}: {state}{said}")
    if len(alike) > 2 * _ENGINES_NAMED:
        lines.append("  ... and more: see this error's `fleet`")
    error = SwapError("\n".join(lines))
    error.step, error.fleet = step, fleet
    if ending is not None:
        error.replies, error.engines, error.was_sent = ending.replies, ending.engines, True
    if isinstance(ending, CallError):
        error.failures, error.__cause__ = dict(ending.failures), ending
        error.was_sent = ending.was_sent or step != "pause"
    return error


def named(engines: Sequence[Engine]) -> str:
    if None in engines:
        return counted(len(engines), "rank")
    names = [f"engine {each}" if isinstance(each, int) else str(each) for each in engines]
    rest = len(names) - _ENGINES_NAMED
    return ", ".join(names[:_ENGINES_NAMED]) + (f" and {rest:,} more" if rest > 0 else "")
