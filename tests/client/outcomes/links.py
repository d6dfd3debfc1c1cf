"""The real client on each link, with the sockets, the threads and the clock taken out.

A link has `ranks`, which are None while dead, and the faults that differ between links. `turn` lets
the client see what has happened.
"""

import asyncio
import itertools
import json
from collections import deque
from unittest import mock

import ts_wire as w
from fuzz.link_targets import Port
from tests.client.outcomes.engines import Rank
from tests.transport.support import REGISTRATION, job
from ts_wire.client.http import carrier as http
from ts_wire.client.http.exchange import Response
from ts_wire.client.session import submissions
from ts_wire.client.session.gateway import GatewaySession
from ts_wire.client.session.internal import InternalSession
from ts_wire.protocol import methods
from ts_wire.protocol.handshake import declared
from ts_wire.protocol.rows import full_batch, slim_batch
from ts_wire.transport import Client, EngineDeadError

TIMEOUT = 5


class ZmqLink(Port):
    """It is the session's port, and the client's carrier too."""

    def __init__(self, world, size, *, is_gateway):
        self.world, self.is_gateway, self.size = world, is_gateway, size
        self.ranks = [Rank(world, has_group=True) for _ in range(size)]
        self.delayed, self.streams = set(), []
        self._numbers = itertools.count()
        self._outputs = [deque() for _ in range(size)]
        self._connections = [0] * size
        self.restart_frontend()

    def restart_frontend(self):
        """On the internal link ZMQ gives the new frontend what was meant for the old one."""
        cls = GatewaySession if self.is_gateway else InternalSession
        self.session = cls(self, self.size, 1000)
        self.client = Client(self, "gateway" if self.is_gateway else "internal", self.size)
        if self.is_gateway:
            self._outputs = [deque() for _ in self.ranks]
        self.streams.clear()
        self._connect([index for index, rank in enumerate(self.ranks) if rank])

    def kill(self, index):
        """The ranks of the internal link end together."""
        doomed = [each for each in self._fellows(index) if self.ranks[each]]
        self.turn()
        for each in doomed:
            self.ranks[each], self._outputs[each] = None, deque()
            if self.is_gateway:
                self.session.on_disconnect(each, self.world.now)
                self.session.on_output_lost(self._connections[each], self.world.now)
            else:
                self.session.on_disconnect("output", self.world.now, self._connections[each])
        if doomed and not self.is_gateway:
            self.session.on_disconnect("input", self.world.now)

    def revive(self, index):
        dead = [each for each in self._fellows(index) if not self.ranks[each]]
        for each in dead:
            self.ranks[each] = Rank(self.world, has_group=False)
        self._connect(dead)

    def submit_job(self, length):
        request = job(rid=f"job{next(self._numbers)}", max_new_tokens=length)
        self.streams.append(self._start(submissions.stream(self.session, request, TIMEOUT)))
        self.streams[-1].wants_rows = True

    def abort_all(self):
        self.session.abort(None)

    def turn(self):
        has_news = False
        for index, outputs in enumerate(self._outputs):
            while outputs and index not in self.delayed:
                has_news = True
                self.session.on_output(outputs.popleft(), self.world.now, self._connections[index])
        self.session.advance(self.world.now)
        return has_news

    def views_of(self, name):
        """Return, for each process that a status may be about, its weights and its pause."""
        ranks = self.ranks if name is None else [self.ranks[name]]
        return [[(rank, rank.weights, rank.is_paused)] if rank else [] for rank in ranks]

    def close(self):
        pass

    def _fellows(self, index):
        return [index] if self.is_gateway else range(self.size)

    def _connect(self, indexes):
        if indexes and not self.is_gateway:
            self.session.on_connect("input")
        for index in indexes:
            self._connections[index] = next(self._numbers)
            if self.is_gateway:
                self.session.on_output_opened()
                self.session.on_registration(index, declared(REGISTRATION), self.world.now)
            else:
                self.session.on_connect("output")

    # The port.

    def send(self, engine, frames):
        sent = w.decode_request(frames) if self.is_gateway else w.Message.decode_frames(frames)
        is_for_one = self.is_gateway or isinstance(sent, w.TokenizedGenerateReqInput)
        for index in [engine] if is_for_one else range(self.size):
            if self.ranks[index]:
                request = methods.request_of(sent) if isinstance(sent, w.ControlCall) else sent
                self.ranks[index].inbox.append((request, self._emitter(index, sent)))

    def _emitter(self, index, sent):
        outputs = self._outputs[index]

        def emit(output):
            if isinstance(output, w.OutputRow):
                output = slim_batch([output], index) if self.is_gateway else full_batch([output])
            elif isinstance(sent, w.ControlCall):
                output = w.ControlReplySlim(call_id=sent.call_id, **output.outcome()._asdict())
            outputs.append([output.encode()])

        return emit

    # The carrier.

    changes = property(lambda self: list(self.session.roster.changes))
    incarnations = property(lambda self: self.session.roster.incarnations)
    registrations = property(lambda self: self.session.fleet.present if self.is_gateway else {})
    check_may_block = check_alive = warn = close

    def start_request(self, request, timeout, engines):
        return self._start(submissions.typed_call(self.session, request, timeout, engines))

    def start_call(self, method, args, timeout, engines):
        return self._start(submissions.named_call(self.session, method, args, timeout, engines))

    def cancel(self, item):
        return self.session.cancel(item)

    def _start(self, item):
        self.session.submit(item, self.world.now)
        return item


class HttpLink:
    """Stock frontends, or a gateway's ZMQ workers if the world `reports` no versions.

    The first request to a worker that is `delayed` waits in the network. Later ones overtake it.
    """

    def __init__(self, world, size):
        self.world, self.size = world, size
        self.ranks = [Rank(world, has_group=True) for _ in range(size)]
        self.names = [f"http://worker{index}.invalid" for index in range(size)]
        self.delayed, self.streams, self.client = set(), [], None
        self._in_network, self._awaited = [], [set() for _ in range(size)]
        self._last_word, self._last_paused = {}, {}
        self._numbers = itertools.count()
        self._loop = asyncio.SelectorEventLoop()
        self._loop.time = lambda: world.now
        self.restart_frontend()

    def restart_frontend(self):
        """No client can know what another has left in the network, so that arrives first."""
        self._end_tasks()
        self._deliver(everything=True)
        urls = self.names if self.world.reports else ["http://gateway.invalid"]
        with (
            mock.patch.object(http, "Exchanger", self._as_exchanger),
            mock.patch.object(http, "threading"),
            mock.patch.object(asyncio, "SelectorEventLoop", lambda: self._loop),
        ):
            self.client = Client.http(*urls, token="")

    def kill(self, index):
        self.ranks[index] = None
        for answer in self._awaited[index]:
            if not answer.done():
                answer.set_result(None)

    def revive(self, index):
        self.ranks[index] = self.ranks[index] or Rank(self.world, has_group=False)

    def submit_job(self, length):
        for rank in filter(None, self.ranks):
            request = job(rid=f"job{next(self._numbers)}", max_new_tokens=length).request
            rank.inbox.append((request, lambda row: None))

    def abort_all(self):
        self.client.abort_all()

    def turn(self):
        has_news = self._deliver()
        while True:
            self._loop.call_soon(self._loop.stop)
            self._loop.run_forever()
            if not self._loop._ready:
                return has_news
            has_news = True

    def views_of(self, name):
        """Over HTTP nothing is known of a worker after its last answer that showed its weights."""
        index = self.names.index(name)
        rank, views = self.ranks[index], []
        # Nor does a restart show in any way whether a worker is still paused.
        is_paused = not rank or rank is not self._last_paused.get(index) or rank.is_paused
        if rank := rank or self._last_paused.get(index):
            views.append((rank, rank.weights, is_paused))
        if index in self._last_word:
            views.append((*self._last_word[index], is_paused))
        return [views]

    def close(self):
        self._end_tasks()
        self._loop.close()

    def _end_tasks(self):
        self.turn()
        for task in asyncio.all_tasks(self._loop):
            task.cancel()
        self.turn()

    def _as_exchanger(self, secret, needs_tls):
        self.secret = secret
        return self

    async def exchange(self, url, body, on_sending=lambda: None):
        route, is_direct = url.rpartition("/")[2], self.world.reports
        if route == "workers":
            listing = [
                {"id": f"worker{index}", "url": name, "connection_mode": "zmq"}
                for index, name in enumerate(self.names)
            ]
            return Response(404, {}) if is_direct else Response(200, {"workers": listing})
        index = int(url.rpartition("worker")[2][0])
        if self.ranks[index] is None and is_direct:
            raise EngineDeadError("cannot connect")
        on_sending()
        answer = self._loop.create_future()
        self._awaited[index].add(answer)
        is_late = index in self.delayed and (index, True) not in [
            each[:2] for each in self._in_network
        ]
        self._in_network.append((index, is_late, route, json.loads(body or "{}"), answer))
        if (response := await answer) is None:
            raise EngineDeadError("the connection broke")
        return response

    def _deliver(self, *, everything=False):
        waiting, self._in_network = self._in_network, []
        for index, is_late, *request in sorted(waiting, key=lambda each: each[1]):
            if is_late and index in self.delayed and not everything:
                self._in_network.append((index, is_late, *request))
            else:
                self._serve(index, *request)
        return len(self._in_network) < len(waiting)

    def _serve(self, index, route, body, answer):
        rank = self.ranks[index]

        def respond(response, *, shows_weights=False):
            if not answer.done():
                answer.set_result(response)
                if shows_weights:
                    self._last_word[index] = rank, dict(rank.weights)

        def reply(output):
            success = output.outcome().success
            if success and route == "pause_generation" and not answer.done():
                self._last_paused[index] = rank
            response = Response(200 if success else 400, {"success": success})
            respond(response, shows_weights=route.startswith("update"))

        def resume(paused):
            rank.inbox.append((w.ResumeSchedulerReqInput(), reply)) if paused.success else reply(
                paused
            )

        if rank is None:
            respond(None)
        elif route == "get_weight_version" and not self.world.reports:
            respond(Response(501, {}))
        elif route == "get_weight_version":
            version = {"weight_version": rank.state.weight_version or "default"}
            respond(Response(200, version), shows_weights=True)
        elif route == "abort_request":
            rank.inbox.append((w.PauseSchedulerReqInput(mode="abort"), resume))
        else:
            rank.inbox.append((methods.request_named(route, body), reply))
