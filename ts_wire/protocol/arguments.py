"""Checks of the numbers that callers give to clients and servers."""

import numbers

from ts_wire.protocol.errors import MisuseError
from ts_wire.text import quoted

STARTUP_SECONDS = 600.0


def seconds(given: object, default: float, name: str = "timeout") -> float:
    if given is None:
        return default
    if isinstance(given, (float, int, numbers.Real)) and not isinstance(given, bool):
        value = float(given)
        if value >= 0:
            return value
    raise MisuseError(f"{name} must be 0 or more seconds, not {quoted(given)}")


def integer(name: str, given: object, lowest: int, highest: int) -> int:
    if isinstance(given, (int, numbers.Integral)) and not isinstance(given, bool):
        value = int(given)
        if lowest <= value <= highest:
            return value
    reason = f"must be an integer from {lowest:,} to {highest:,}, not {quoted(given)}"
    raise MisuseError(f"{name} {reason}")
