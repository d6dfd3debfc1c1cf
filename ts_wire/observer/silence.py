"""What is known of one engine's silence, and the outage that it may have become."""

from dataclasses import dataclass
from math import inf
from typing import Literal

from ts_wire.observer.findings import Moment
from ts_wire.observer.likely_state import Cause
from ts_wire.observer.meanings import LoadReport

Debt = Literal["tokens", "reply", "handshake", "report"]


@dataclass(slots=True)
class Outage:
    """A silence that has outlasted the patience.

    Attributes:
        start: Since when the engine has owed something in vain, and `at` the message of that time.
        owed: What it owes, in words that name no request.
        cause: The pause or release that holds its requests.
        grace: The seconds that it was given on top of the patience.
    """

    start: float
    at: Moment
    debt: Debt
    owed: str
    cause: Cause | None = None
    rid: str | None = None
    grace: float = 0.0


@dataclass(slots=True)
class Silence:
    """The clock of an engine's wait for tokens, and its other signs of life. Times are `elapsed`.

    Attributes:
        since: When the wait began, moved on by the stretches in which no request was waiting.
        at: The message that began it.
        heard_at, last_token: When it last sent anything that shows work, and a token.
        gave_up: How many callers have aborted their requests during it.
        last_abort: The latest of those: its time, its wait, and whether it had got any output.
        busy_until: When its latest long operation ended.
        checked_at: When it was last checked for an outage.
        invited: The frontend's step of the handshake, until the engine has taken its next.
        report: Its latest load report, which came at `reported`. The last change was at `moved`.
    """

    since: float = 0.0
    at: Moment | None = None
    heard_at: float = -inf
    last_token: float = -inf
    gave_up: int = 0
    last_abort: tuple[float, float, bool] = (0.0, 0.0, False)
    outage: Outage | None = None
    busy_until: float = -inf
    checked_at: float = -inf
    invited: Moment | None = None
    report: LoadReport | None = None
    reported: Moment | None = None
    moved: Moment | None = None


def time_of(moment: Moment) -> float:
    """A message without a time is never long ago."""
    return inf if moment.elapsed is None else moment.elapsed
