"""Every struct of the protocol, by name."""

from ts_wire.messages import (
    calls,
    control,
    generate,
    handshake,
    internal,
    kv_events,
    multimodal,
    outputs,
)
from ts_wire.wire import Wire

STRUCTS: dict[str, type[Wire]] = {
    value.tag(): value
    for module in (control, calls, generate, outputs, multimodal, handshake, internal, kv_events)
    for value in vars(module).values()
    if isinstance(value, type) and issubclass(value, Wire) and value.__module__ == module.__name__
}
