"""The frontend's side of every link. `ts_wire.transport` exports its public names."""
