"""A session with no sockets. The test plays the engines and the clock."""

import ts_wire as w
from tests.transport.support import REGISTRATION, job
from ts_wire.client.session import submissions
from ts_wire.client.session.gateway import GatewaySession
from ts_wire.client.session.internal import InternalSession
from ts_wire.client.session.pending import Readiness
from ts_wire.protocol.handshake import declared
from ts_wire.protocol.rows import full_batch, slim_batch

FLUSH, FLUSHED = w.FlushCacheReqInput(), w.FlushCacheReqOutput(success=True)


class Desk:
    """The session's port. Engine N's outputs come on connection N."""

    where = "here"

    def __init__(self, is_gateway, size=2, present=None, max_pending=100):
        self.is_gateway, self.now, self.full = is_gateway, 0.0, set()
        self._sent, self._problems = [], []
        self.session = (GatewaySession if is_gateway else InternalSession)(self, size, max_pending)
        for engine in range(size) if present is None else present:
            self.join(engine)

    def has_room(self, engine, frames):
        return engine not in self.full and bool(frames)

    def send(self, engine, frames):
        decode = w.decode_request if self.is_gateway else w.Message.decode_frames
        self._sent.append((engine, decode(frames)))

    def obstacles(self):
        return ["a firewall"]

    def report(self, problem):
        self._problems.append(f"{type(problem).__name__}: {problem}")

    def sent(self):
        """Return the engines and requests since this was last asked."""
        sent, self._sent = self._sent, []
        return sent

    def tags(self):
        return [(engine, type(request).__name__) for engine, request in self.sent()]

    def problems(self):
        problems, self._problems = self._problems, []
        return problems

    def join(self, engine, registration=None):
        if self.is_gateway:
            self.session.on_output_opened()
            self.session.on_registration(engine, registration or declared(REGISTRATION), self.now)
        else:
            for side in ["input"] * (engine == 0) + ["output"]:
                self.session.on_connect(side)
        self.wait(0)

    def leave(self, engine):
        """The engine exits, and the session has time to settle."""
        if self.is_gateway:
            self.session.on_disconnect(engine, self.now)
            self.session.on_output_lost(engine, self.now)
        else:
            for side in ["input"] * (engine == 0) + ["output"]:
                self.session.on_disconnect(side, self.now, engine)
        self.wait(0.125)

    def wait(self, seconds):
        """As in the driver, only the session's own alarm wakes it."""
        end = self.now + seconds
        self.session.advance(self.now)
        while self.session.wake_at <= end:
            self.now = max(self.now, self.session.wake_at)
            self.session.advance(self.now)
        self.now = end

    def submit(self, item):
        self.session.submit(item, self.now)
        self.wait(0)
        return item

    def ask(self, request=FLUSH, timeout=60, engines=None):
        return self.submit(submissions.typed_call(self.session, request, timeout, engines))

    def call(self, method, *args, timeout=60, engines=None):
        return self.submit(submissions.named_call(self.session, method, [*args], timeout, engines))

    def ready(self, timeout=60):
        return self.submit(Readiness("waiting", timeout, []))

    def generate(self, rid="r", timeout=60, engines=None, **options):
        built = job(rid=rid, **options)
        return self.submit(submissions.stream(self.session, built, timeout, engines))

    def say(self, output, *engines):
        for engine in engines or [0]:
            frames = [output if isinstance(output, bytes) else output.encode()]
            self.session.on_output(frames, self.now, engine)
            self.wait(0)

    def rows(self, *rows, engine=0):
        self.say((slim_batch if self.is_gateway else full_batch)(list(rows)), engine)

    def answer_calls(self, refusing=(), silent=()):
        """Answer the calls by name that have been sent."""
        for engine, call in self.sent():
            if engine not in silent:
                reply = w.ControlReplySlim(call_id=call.call_id, success=engine not in refusing)
                self.say(reply, engine)


def row(rid, ids, count, finished="", **fields):
    return w.OutputRow(rid, list(ids), finished, 2, count, 0, [], [], **fields)


def failure(item):
    """Return how something has failed, or None if it is still pending."""
    assert item.is_done == (item.error is not None)
    return item.error and f"{type(item.error).__name__}: {item.error}"


def refusal(action, *args, **options):
    """Return the error that is raised at once."""
    try:
        action(*args, **options)
    except w.WireError as error:
        return f"{type(error).__name__}: {error}"
    raise AssertionError("it was not refused")
