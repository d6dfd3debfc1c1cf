"""A session without sockets or threads."""

import ts_wire as w
from fuzz.link_targets import Port, connected_session
from tests.transport.support import job
from ts_wire.client.session import submissions
from ts_wire.protocol.rows import encode_rows


class Offline(Port):
    """A session with one engine, and its port."""

    def __init__(self, is_gateway):
        self.index = 0 if is_gateway else None
        self.session = connected_session(self, is_gateway)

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
