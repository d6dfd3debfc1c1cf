"""A check of the simulator, over a link that can make it misbehave."""

import collections
import contextlib
from unittest import mock

import pytest

from ts_wire import BatchTokenIDOut, BatchTokenIDOutSlim, ControlCall, ControlReplySlim, WireError
from ts_wire.protocol.methods import request_of
from ts_wire.protocol.rows import full_batch, rows_of, slim_batch
from ts_wire.testing import EngineCheck, SimulatedEngine
from ts_wire.testing.check import reading, rig
from ts_wire.testing.check.link import Arrival, RawLink

both_links = pytest.mark.parametrize("link", ["internal", "gateway"])


class Flaw:
    """What is wrong with an engine. Each method returns what takes its argument's place."""

    def request(self, request, say_yes):
        """`say_yes()` sends a successful reply in the engine's name."""
        return [request]

    def row(self, row):
        return [row]

    def reply(self, reply, request):
        return [reply]


def flaw(**methods):
    return type("Planted", (Flaw,), {name: staticmethod(each) for name, each in methods.items()})()


class FlawedLink(RawLink):
    def __init__(self, wanted, flaw):
        super().__init__(wanted)
        self.flaw, self.ready, self.asked = flaw, collections.deque(), {}

    def send(self, frames, engine):
        message = request = reading.request_in(frames, self.is_gateway)
        if message is None:
            return super().send(frames, engine)
        yes = None
        if isinstance(message, ControlCall):
            with contextlib.suppress(WireError):
                request = request_of(message)
            self.asked[message.call_id] = request
            yes = ControlReplySlim(call_id=message.call_id, success=True, engine_index=engine)
        elif hasattr(message, "reply_type"):
            self.asked[message.reply_type()] = request

        def say_yes():
            reply = yes or message.reply_type()(success=True)
            self.ready.append(Arrival([reply.encode()], -1))

        for each in self.flaw.request(request, say_yes):
            is_same = each is request
            super().send(frames if is_same else reading.frames_of(each, self.is_gateway), engine)
        return True

    def receive(self, seconds):
        if not self.ready and (arrival := super().receive(seconds)) is not None:
            for each in self._changed(reading.output_in(arrival.frames, self.is_gateway)):
                self.ready.append(Arrival([each.encode()], arrival.connection))
        return self.ready.popleft() if self.ready else None

    def _changed(self, output):
        if isinstance(output, BatchTokenIDOut):
            return [full_batch([new]) for row in rows_of(output) for new in self.flaw.row(row)]
        if isinstance(output, BatchTokenIDOutSlim):
            return [slim_batch([new]) for row in output.rows() for new in self.flaw.row(row)]
        return self.flaw.reply(output, self.asked.get(getattr(output, "call_id", type(output))))


def simulator(addresses, **options):
    if addresses.handshake is not None:
        return SimulatedEngine.gateway(addresses.handshake, **options)
    return SimulatedEngine.internal(input=addresses.input, output=addresses.output, **options)


@contextlib.contextmanager
def checking(link, planted=None, **options):
    """Yield a check. By default it starts one simulated rank, and is told so."""
    options = {"start": simulator, "engines": 1, "timeout": 60} | options
    make_link = RawLink if planted is None else lambda wanted: FlawedLink(wanted, planted)
    with (
        mock.patch.object(rig, "RawLink", make_link),
        getattr(EngineCheck, link)(**options) as check,
    ):
        yield check


def rules_in(report):
    return {breach.rule for breach in report.breaches}
