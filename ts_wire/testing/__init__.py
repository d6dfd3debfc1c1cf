"""Tools for testing programs that speak the protocol, with no GPU."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ts_wire.testing.engine import SimulatedEngine
else:

    def __getattr__(name: str) -> object:
        # Those who only want `strategies` should not pay for ZMQ.
        if name == "SimulatedEngine":
            from ts_wire.testing.engine import SimulatedEngine

            return SimulatedEngine
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = ["SimulatedEngine"]
