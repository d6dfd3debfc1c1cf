"""Where faults go that concern no caller."""

import logging
from collections import deque

from ts_wire.errors import WireError

_log = logging.getLogger("ts_wire.transport")
_KEPT = 100


class Problems:
    def __init__(self) -> None:
        self.latest: deque[WireError] = deque(maxlen=_KEPT)

    def report(self, problem: WireError) -> None:
        # A traceback would keep the message's frames alive.
        self.latest.append(problem.with_traceback(None))
        _log.warning("%s", problem, exc_info=problem.__cause__)
