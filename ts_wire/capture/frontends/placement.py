"""Finds out which frontend each message belongs to.

How it works. A message carries the address of the frontend's socket, but nothing says which input
and which output belong together. A handshake does, if the capture holds it, and so do the names of
a gateway's sockets. Otherwise the first answer does: an output that names a request, or answers a
call, belongs with the input that sent it.

Until that is known, the messages of a new input address wait here. They are all requests, so their
own lines lack nothing meanwhile. If no answer comes, the address is either a further hop of another
frontend's requests (see `copies`) or a frontend of its own.

A reply without an id may fit several frontends, and an output from before the capture fits none.
An output that was placed on such weak evidence moves if a request's id shows it to be another's.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

from ts_wire.capture.frontends.addresses import fits, host_and_port
from ts_wire.capture.frontends.copies import Copies, Takers
from ts_wire.capture.frontends.entry import Entry
from ts_wire.capture.frontends.link import ObservedLink
from ts_wire.capture.message import GATEWAY_INPUT, GATEWAY_OUTPUT, ConnectionChange
from ts_wire.observer import meanings
from ts_wire.observer.events import Policy

_MOST_FRONTENDS = 256
_MOST_ADDRESSES = 4096
_MOST_WAITING, _MOST_WAITING_BYTES = 1024, 1 << 24


@dataclass(slots=True, eq=False)
class _Address:
    """One address of a frontend.

    Attributes:
        waiting: Its messages while it has no observer.
        keys: What answers to those would carry.
        changes: Its first changes of connections, with their indexes and times.
    """

    address: str
    kind: str | None
    observer: ObservedLink | None = None
    is_sure: bool = False
    process: int | None = None
    waiting: list[tuple[Entry, Takers | None]] = field(default_factory=list)
    keys: set[Hashable] = field(default_factory=set)
    changes: list[tuple[ConnectionChange, int, float | None]] = field(default_factory=list)


class Frontends:
    """Gives each message to its observer. Messages without an address go to the first.

    Attributes:
        settled: The observer of each address whose outputs need no second look.
    """

    def __init__(self, policy: Policy) -> None:
        self.observers = [ObservedLink(policy, 1, 1)]
        self.settled: dict[str | None, ObservedLink] = {}
        self._policy, self._copies = policy, Copies()
        self._sockets: dict[str, _Address] = {}
        self._unplaced: list[_Address] = []
        self._invited: dict[str, ObservedLink] = {}
        self._waiting_bytes = 0

    def addresses_of(self, observer: ObservedLink, kind: str | None = None) -> list[str]:
        own = (each for each in self._sockets.values() if each.observer is observer)
        return [each.address for each in own if kind in (None, each.kind)]

    def links(self, frontend: int | None = None) -> list[ObservedLink]:
        """Return those of one frontend, or of all. One whose addresses have all moved is none."""
        used = {self.observers[0], *(each.observer for each in self._sockets.values())}
        return [e for e in self.observers if e in used and frontend in (None, e.reporter.frontend)]

    def take(self, entry: Entry) -> None:
        message, takers = entry.message, None
        is_relayable = message.socket == "input" and message.sender == "frontend"
        if is_relayable and message.frames and len(message.frames[0]) != 1:
            takers = self._copies.takers_of(entry)
        socket = self._socket(message.address, message.socket)
        # A load report may go to a socket of its own, so it does not show whose address that is.
        telling = None if isinstance(entry._meaning, meanings.LoadReport) else entry._meaning
        if message.address is None and telling is not None:
            socket = self._nameless(message.socket)
        if socket is None:
            _follow(self.observers[0], entry, takers)
            return
        if socket.kind == "output":
            self._place_output(socket, telling)
        elif socket.observer is None:
            self._place_input(socket, entry._meaning)
        if socket.observer is not None:
            _follow(socket.observer, entry, takers)
        elif telling is None and getattr(entry._meaning, "is_periodic", False):
            if len(owners := self._possible_owners(socket)) == 1:
                _follow(owners[0], entry, takers)
        elif socket.kind != "output" and telling is not None:
            self._hold(socket, entry, takers)
        if socket.observer is None and len(self.observers) == 1 and len(self._unplaced) < 2:
            has_rival = self.addresses_of(self.observers[0], socket.kind)
            entry.frontend = None if has_rival else 1

    def change(self, change: ConnectionChange, index: int, elapsed: float | None) -> None:
        if (change.kind, change.socket) == ("closed", "input"):
            # The connection that takes its place carries new requests, not copies.
            self._copies = Copies()
        if change.process is not None and (change.kind, change.socket) == ("closed", None):
            self._end_process(change.process, elapsed)
            return
        before = self._sockets.get(change.address or "")
        if before and before.process and change.process not in (None, before.process):
            self._end_process(before.process, elapsed)
        socket = self._socket(change.address, change.socket)
        if socket is None:
            for observer in self.observers:
                if observer.ended_at is None and change.process in (
                    None,
                    observer.process or change.process,
                ):
                    observer.follow_change(change, index, elapsed)
            return
        socket.process = change.process if change.process is not None else socket.process
        if len(socket.changes) < _MOST_WAITING:
            socket.changes.append((change, index, elapsed))
        if socket.observer is not None:
            socket.observer.follow_change(change, index, elapsed)

    def settle(self, until: float | None = None) -> None:
        """Place what is still waiting, since no answer will come. With a time, only older ones."""
        for socket in list(self._unplaced):
            if until is None or (socket.waiting[0][0].elapsed or 0) <= until:
                self._place_unanswered(socket)
        for socket in [each for each in self._sockets.values() if each.observer is None]:
            is_due = until is None or any(each.kind == "closed" for each, _, _ in socket.changes)
            if is_due and not socket.waiting and (lacking := self._lacking(socket.kind, socket)):
                self._place(socket, min(lacking, key=lambda c: self._distance(socket, c)), False)

    def _end_process(self, process: int, elapsed: float | None) -> None:
        """Free its addresses, since its successor may bind the same."""
        for socket in [each for each in self._sockets.values() if each.process == process]:
            if socket.waiting:
                self._place_unanswered(socket)
            del self._sockets[socket.address]
            if socket.observer is not None:
                socket.address, socket.process = f"{socket.address} of process {process}", None
                self._sockets[socket.address] = socket
                socket.observer.end(elapsed)
        self._copies = Copies()
        self._list_settled()

    def _socket(self, address: str | None, kind: str | None) -> _Address | None:
        if address is None:
            return None
        if address not in self._sockets and len(self._sockets) < _MOST_ADDRESSES:
            self._sockets[address] = _Address(address, kind)
        return self._sockets.get(address)

    def _nameless(self, kind: str | None) -> _Address:
        """Stand in for an address that the capture does not give. It is the first frontend's."""
        name = f"an unnamed {kind}"
        if name not in self._sockets:
            self._sockets[name] = _Address(name, kind)
            self._place(self._sockets[name], self.observers[0])
        return self._sockets[name]

    def _place_input(self, socket: _Address, meaning: meanings.Meaning | None) -> None:
        if isinstance(meaning, meanings.Invitation):
            named = meaning.inputs[:1] + meaning.outputs[:1]
            known = (
                s.observer for s in self._sockets.values() for n in named if fits(s.address, n)
            )
            observer = next(filter(None, known), None) or self._new()
            self._invited.update(dict.fromkeys(named, observer))
            self._place(socket, observer)
        elif socket.kind == "input" and not socket.waiting:
            fresh = (
                each
                for each in self._lacking("input", socket)
                if each in self._lacking("output", socket)
            )
            if chosen := self._inviter(socket) or next(fresh, None):
                self._place(socket, chosen)

    def _place_output(self, socket: _Address, meaning: meanings.Meaning | None) -> None:
        own = socket.observer
        if own is None and (inviter := self._inviter(socket)):
            self._place(socket, inviter)
        elif meaning is None:
            return
        elif not socket.is_sure and (input_ := self._input_named_like(socket)):
            is_free = own is not None and not self.addresses_of(own, "input")
            observer = input_.observer or (own if is_free else None) or self._new()
            self._place(input_, observer)
            self._place(socket, observer)
        elif hop := next(
            (s for s in self._unplaced if self._is_late_hop(s, socket, meaning)), None
        ):
            self._place(socket, self.observers[0], _is_telling(meaning) or socket.is_sure)
            self._place(hop, self.observers[0])
        elif own is not None and own.expects(meaning):
            if not socket.is_sure and _is_telling(meaning):
                self._place(socket, own)
        elif self._unplaced or not socket.is_sure:
            self._place_by_answer(socket, meaning)

    def _place_by_answer(self, socket: _Address, answer: meanings.Meaning) -> None:
        own, keys, is_sure = socket.observer, _keys_of(answer), _is_telling(answer)
        inputs = [
            e for e in self._unplaced if not keys.isdisjoint(e.keys) and _may_match(e, socket)
        ]
        if own is not None and inputs:
            is_ours = not self.addresses_of(own, "input") or self._forwarder(inputs[0]) is own
            if is_ours or socket.is_sure:
                self._place(inputs[0], own)
                self._place(socket, own, is_sure or socket.is_sure)
                return
        if socket.is_sure:
            return
        senders = [each for each in self._possible_owners(socket) if each.expects(answer)]
        free = [each for each in senders if each in self._lacking("output", socket)]
        candidates: list[ObservedLink | _Address] = [*free, *inputs] or [*senders]
        if candidates:
            chosen = min(candidates, key=lambda each: self._distance(socket, each))
            observer = chosen if isinstance(chosen, ObservedLink) else self._new()
            if isinstance(chosen, _Address):
                self._place(chosen, observer)
            self._place(socket, observer, is_sure)
        elif own is None and not getattr(answer, "is_echo", False):
            self._place(
                socket, next(iter(self._lacking("output", socket)), None) or self._new(), False
            )

    def _is_late_hop(self, input_: _Address, output: _Address, answer: meanings.Meaning) -> bool:
        """After a late start, a hop may show a request whose original came before the capture.

        So on the internal link, a host with one output is taken to have one frontend.
        """
        is_late = any(change.kind == "joined" for change, _, _ in output.changes)
        if not is_late or input_.keys.isdisjoint(_keys_of(answer)):
            return False
        is_internal = any(takers is not None for _, takers in input_.waiting)
        outputs = sum(each.kind == "output" for each in self._sockets.values())
        is_elsewhere, _ = self._distance(input_, self.observers[0])
        return (
            is_internal
            and outputs == 1
            and not is_elsewhere
            and _may_match(input_, self.observers[0])
        )

    def _place_unanswered(self, socket: _Address) -> None:
        without_input = (
            self._lacking("input", socket)
            if socket.kind == "input"
            else self._possible_owners(socket)
        )
        observer = self._forwarder(socket) or next(iter(without_input), None)
        self._place(socket, observer or self._new())

    def _forwarder(self, socket: _Address) -> ObservedLink | None:
        """Return the observer whose requests this input only repeats, if there is one."""
        repeated = [(entry, min(takers)) for entry, takers in socket.waiting if takers]
        has_job = any(isinstance(entry._meaning, meanings.Jobs) for entry, _ in repeated)
        requests = sum(entry._meaning is not None for entry, _ in socket.waiting)
        # A trainer sends every frontend the same calls, but then each has an output too.
        is_hop = has_job or (len(repeated) >= requests and not self._has_spare_output(None))
        original = self.observers[repeated[0][1] - 1] if repeated and is_hop else None
        return original if original and _may_match(original, socket) else None

    def _hold(self, socket: _Address, entry: Entry, takers: Takers | None) -> None:
        assert entry._meaning is not None
        socket.waiting.append((entry, takers))
        socket.keys |= _keys_of(entry._meaning)
        self._waiting_bytes += sum(map(len, entry.message.frames))
        if socket not in self._unplaced:
            self._unplaced.append(socket)
            self._list_settled()
        if len(socket.waiting) >= _MOST_WAITING or self._waiting_bytes > _MOST_WAITING_BYTES:
            self._place_unanswered(socket)

    def _place(self, socket: _Address, observer: ObservedLink, is_sure: bool = True) -> None:
        is_new = socket.observer is not observer
        if is_new and socket.observer is not None:
            # It will not see the end of the requests that it has taken for its own.
            socket.observer.requests.epoch += 1
        if socket.process is not None and observer.process is None:
            observer.belong_to(socket.process, self.observers)
        socket.observer, socket.is_sure = observer, is_sure
        waiting, socket.waiting, socket.keys = socket.waiting, [], set()
        if socket in self._unplaced:
            self._unplaced.remove(socket)
        for change in socket.changes if is_new else ():
            observer.follow_change(*change)
        for entry, takers in waiting:
            self._waiting_bytes -= sum(map(len, entry.message.frames))
            _follow(observer, entry, takers)
        self._list_settled()

    def _list_settled(self) -> None:
        self.settled = {}
        for each in () if self._unplaced else self._sockets.values():
            if each.observer is not None and (each.is_sure or len(self.observers) == 1):
                self.settled[each.address] = each.observer
        if {"an unnamed input", "an unnamed output"} <= self.settled.keys():
            self.settled[None] = self.observers[0]

    def _new(self) -> ObservedLink:
        last = self.observers[-1]
        if self.addresses_of(last) and len(self.observers) < _MOST_FRONTENDS:
            frontend = max(each.reporter.frontend for each in self.observers) + 1
            self.observers.append(ObservedLink(self._policy, last.number + 1, frontend))
        return self.observers[-1]

    def _possible_owners(self, socket: _Address) -> list[ObservedLink]:
        return [e for e in self.observers if e.ended_at is None and _may_match(e, socket)]

    def _lacking(self, kind: str | None, socket: _Address) -> list[ObservedLink]:
        having = {each.observer for each in self._sockets.values() if each.kind == kind}
        return [each for each in self._possible_owners(socket) if each not in having]

    def _inviter(self, socket: _Address) -> ObservedLink | None:
        named = (each for name, each in self._invited.items() if fits(socket.address, name))
        return next((each for each in named if each in self._lacking(socket.kind, socket)), None)

    def _input_named_like(self, output: _Address) -> _Address | None:
        """A gateway gives all its workers' calls the same ids, so a reply fits any of them."""
        path = output.address.removesuffix(GATEWAY_OUTPUT)
        found = self._sockets.get(path + GATEWAY_INPUT) if path != output.address else None
        return found if found and _may_match(found, output) else None

    def _has_spare_output(self, but: _Address | None) -> bool:
        outputs = (each for each in self._sockets.values() if each.kind == "output")
        return any(each.observer is None and each is not but for each in outputs)

    def _distance(self, socket: _Address, other: ObservedLink | _Address) -> tuple[bool, int]:
        """A frontend's sockets are on one host, and as a rule on neighbouring ports."""
        addresses = [other.address] if isinstance(other, _Address) else self.addresses_of(other)
        host, port = host_and_port(socket.address)
        other_host, other_port = host_and_port(addresses[0]) if addresses else (host, port)
        # With only one output, the other inputs are hops, which may be on any port.
        return host != other_host, abs(port - other_port) if self._has_spare_output(socket) else 0


def _follow(observer: ObservedLink, entry: Entry, takers: Takers | None) -> None:
    number, entry.frontend = observer.number, observer.reporter.frontend
    if takers is not None:
        # After a late start, an abort may be seen before the only copy of its job.
        is_abort = isinstance(entry._meaning, meanings.Cancellation)
        if number in takers and not (is_abort and observer.engines.joined_late):
            return
        takers.add(number)
    observer.follow(entry, entry._meaning)


def _may_match(one: ObservedLink | _Address, other: ObservedLink | _Address) -> bool:
    return one.process is None or other.process in (None, one.process)


def _keys_of(meaning: meanings.Meaning) -> set[Hashable]:
    if isinstance(meaning, (meanings.CallSent, meanings.CallAnswered)):
        return {(meaning.has_id, meaning.key)}
    return set() if isinstance(meaning, meanings.Cancellation) else {*meanings.rids_of(meaning)}


def _is_telling(answer: meanings.Meaning) -> bool:
    """A request's id shows whose an output is. A call's does not: frontends number calls alike."""
    return isinstance(answer, meanings.Rows)
