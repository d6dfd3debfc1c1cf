"""The engine's side of both ZMQ links. `ts_wire.transport` exports its public names."""
