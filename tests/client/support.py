"""A session without sockets or threads."""

import ts_wire as w
from tests.transport.support import REGISTRATION, job
from ts_wire.client.session import submissions
from ts_wire.client.session.gateway import GatewaySession
from ts_wire.client.session.internal import InternalSession
from ts_wire.protocol.handshake import declared
from ts_wire.protocol.rows import encode_rows


class Offline:
    """A session with one engine, and its port."""

    where = "nowhere"

    def __init__(self, is_gateway):
        self.index = 0 if is_gateway else None
        self.session = (GatewaySession if is_gateway else InternalSession)(self, 1, 100)
        if is_gateway:
            self.session.on_registration(0, declared(REGISTRATION), 0)
        else:
            self.session.on_connect("input")
            self.session.on_connect("output")

    def has_room(self, engine, frames):
        return True

    def send(self, engine, frames):
        pass

    def report(self, problem):
        raise problem

    def submit(self, timeout=None):
        stream = submissions.stream(self.session, job(), timeout)
        self.session.submit(stream, 0)
        return stream

    def step(self, rows, now=0):
        self.session.on_output(encode_rows(rows, self.index), now)
        self.session.advance(now)


def row_for(stream, ids, **fields):
    """Returns the stream's next row."""
    row = w.OutputRow(stream.wire_id, ids, "", 2, stream.received + len(ids), 0, [], [])
    for name, value in fields.items():
        setattr(row, name, value)
    return row
