"""Tools for testing programs that speak the protocol, with no GPU."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ts_wire.observer.breaches import Breach
    from ts_wire.testing.check.checker import EngineCheck
    from ts_wire.testing.check.report import CheckReport, Verdict
    from ts_wire.testing.simulator.engine import SimulatedEngine
else:

    def __getattr__(name: str) -> object:
        # Those who only want `strategies` should not pay for ZMQ.
        if name in _MODULES:
            return getattr(importlib.import_module(_MODULES[name]), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_MODULES = {
    "Breach": "ts_wire.observer.breaches",
    "CheckReport": "ts_wire.testing.check.report",
    "EngineCheck": "ts_wire.testing.check.checker",
    "SimulatedEngine": "ts_wire.testing.simulator.engine",
    "Verdict": "ts_wire.testing.check.report",
}
__all__ = ["Breach", "CheckReport", "EngineCheck", "SimulatedEngine", "Verdict"]
