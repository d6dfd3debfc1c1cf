"""Holds an engine's traffic against the rulebook, for `ts-wire check` and for the inspector."""

from ts_wire.observer.referee.breaches import RULES, Breach
from ts_wire.observer.referee.referee import Referee
from ts_wire.observer.referee.standing import Cause, Standing

__all__ = ["RULES", "Breach", "Cause", "Referee", "Standing"]
