"""Control operations by method name, with an id: what the gateway sends."""

from dataclasses import dataclass
from typing import Any

from ts_wire.messages.bases import GatewayOutput
from ts_wire.messages.conventions import Outcome
from ts_wire.wire import Wire

# The gateway sends calls only to an engine that registers exactly this as `ControlReplySlim`'s
# layout. So it stays as it is when that class gains a field.
GATEWAY_REPLY_LAYOUT = ["call_id", "success", "message", "engine_index"]


@dataclass(slots=True, kw_only=True)
class ControlCall(Wire):
    """A control operation by name, as the gateway sends it (revision 1).

    It gets exactly one `ControlReplySlim` with the same `call_id`.

    Attributes:
        args: Empty, or one item: a map of the operation's fields, or a flush's timeout in seconds.
    """

    call_id: int
    method: str
    args: list[Any]


@dataclass(slots=True, kw_only=True)
class ControlReplySlim(GatewayOutput):
    """One engine's answer to the `ControlCall` with this `call_id` (revision 1)."""

    call_id: int
    success: bool
    message: str | None = None
    engine_index: int = 0

    def outcome(self) -> Outcome:
        """Return whether this engine carried the call out, and what it said."""
        return Outcome(self.success, self.message or "")
