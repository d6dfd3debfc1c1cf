"""The numbers that a recording's writer and reader share."""

import struct

from ts_wire.capture.message import Sender, Socket

MAGIC = b"\x89TSWIRE\n"
VERSION = 2
HEADER = MAGIC + VERSION.to_bytes(2, "little")
# A record's size and checksum. Then its time, socket, sender and engine.
PREFIX, CONTEXT = struct.Struct("<QI"), struct.Struct("<dBBi")
SOCKETS: tuple[Socket | None, ...] = (None, "handshake", "input", "output", "events")
SENDERS: tuple[Sender | None, ...] = (None, "frontend", "engine")
# In the place of a socket's number.
NOTE = 255
NO_ENGINE = -1
LONGEST_TEXT = 255
