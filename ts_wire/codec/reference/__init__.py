"""The reference back end: plain Python over msgpack. The native core must match it exactly."""

from ts_wire.codec.memory import exceeds_memory
from ts_wire.codec.reference.decoder import decode
from ts_wire.codec.reference.encoder import encode
from ts_wire.codec.tables import join_rows, split_columns
from ts_wire.codec.values import are_below

__all__ = ["are_below", "decode", "encode", "exceeds_memory", "join_rows", "split_columns"]
