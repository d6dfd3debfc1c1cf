"""Handshakes and reply matching, with no sockets and no clock. `ts_wire.transport` drives it."""
