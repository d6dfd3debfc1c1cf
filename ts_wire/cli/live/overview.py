"""What the table, /health and /metrics are made from."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias, get_args

from ts_wire.capture import Health
from ts_wire.observer.status import Condition, EngineCondition

# The worst comes first.
STATES: tuple[str, ...] = get_args(Condition)
TROUBLES = ("stalled", "gone")
_RATE_SECONDS = 3.0
# A finding's rule, and whether it is a fault.
Kind: TypeAlias = tuple[str, bool]


class EngineRow(NamedTuple):
    """`label` is the engine's number or, if that is not known, its place: `?1`, `?2`."""

    engine: EngineCondition
    label: str
    tokens_a_second: float


class Overview(NamedTuple):
    """All that is known at one moment. Other threads read it, so none of it ever changes.

    Attributes:
        made: When, by the monotonic clock. The last one, which never grows old, has infinity.
        rows: Engines in trouble come first.
        missing: Which frontend has ended, if that is trouble.
    """

    made: float
    health: Health
    rows: Sequence[EngineRow]
    messages: int
    raised: Mapping[Kind, int]
    cleared: Mapping[Kind, int]
    missing: str

    def troubles(self) -> list[str]:
        """Say which engines are stalled or gone, and why."""
        engines = [row.engine for row in self.rows]
        has_several = len({each.frontend for each in engines}) > 1
        lines = [
            f"{each.name}{f' of frontend {each.frontend}' * has_several} is {each.state}: "
            f"{each.reason}"
            for each in engines
            if each.state in TROUBLES
        ]
        return [*lines, self.missing] if self.missing else lines


class TokenRates:
    """Makes the rows, with each engine's tokens a second over the last few."""

    def __init__(self) -> None:
        self._earlier: deque[tuple[float, dict[tuple[int, str], int]]] = deque()

    def rows_of(self, health: Health, now: float) -> list[EngineRow]:
        counts = {(each.frontend, each.name): each.tokens for each in health.engines}
        self._earlier.append((now, counts))
        while len(self._earlier) > 1 and now - self._earlier[1][0] >= _RATE_SECONDS:
            self._earlier.popleft()
        then, before = self._earlier[0]
        rows, unnumbered = [], Counter[int]()
        for each in health.engines:
            unnumbered[each.frontend] += each.engine is None
            label = f"?{unnumbered[each.frontend]}" if each.engine is None else str(each.engine)
            tokens = max(0, each.tokens - before.get((each.frontend, each.name), 0))
            rows.append(EngineRow(each, label, tokens / (now - then) if now > then else 0.0))
        return sorted(rows, key=lambda row: row.engine.state not in TROUBLES)
