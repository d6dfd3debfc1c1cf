"""Decodes the messages of a capture one by one, and finds the faults of their conversations."""

import math
import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeAlias, final

from ts_wire.capture.coverage import Coverage
from ts_wire.capture.dialects import fields, shapes
from ts_wire.capture.dialects.decoding import Catalog
from ts_wire.capture.dialects.dialect import Check, Dialect, Translator
from ts_wire.capture.frontends.entry import HEADER, Entry
from ts_wire.capture.frontends.link import conditions_of
from ts_wire.capture.frontends.newer import NewerFields
from ts_wire.capture.frontends.placement import Frontends
from ts_wire.capture.frontends.sequences import EventSequences
from ts_wire.capture.frontends.tokenizer import detokenizer
from ts_wire.capture.message import CapturedMessage, ConnectionChange
from ts_wire.errors import UnknownTagError
from ts_wire.observer import meanings
from ts_wire.observer.alerts import Alerts
from ts_wire.observer.events import PATIENCE, CaptureEnd, Policy
from ts_wire.observer.findings import Finding, Findings
from ts_wire.observer.observer import judge_alone
from ts_wire.observer.records import Record, RecordTaker
from ts_wire.observer.status import Health, health_of
from ts_wire.wire import Wire
from ts_wire.wording import printable

if TYPE_CHECKING:
    from ts_wire.capture.formats.sources import Capture

_MOST_REMEMBERED = 4096
_FRONTENDS_NAMED = 16
_MOST_STANDING = 256
# In Unix seconds, some three thousand years either way.
_LARGEST_TIME = 1e11
_REVIEW_SECONDS = 0.2
# While time passes, an input waits this long for the answer that shows whose it is.
_PLACING_SECONDS = 1.0
# With one of these remarks, engines may be missing from the picture.
_BLIND_SPOTS = ("unread-traffic", "encrypted")


# What to do with the messages of one class: its tag, whether it names its engine, whether it holds
# structs, its check and its translator. A bare tuple unpacks faster than a named one.
_Plan: TypeAlias = tuple[str, bool, bool, Check | None, Translator | None]


@final
class Timeline:
    """Takes a capture's messages in order. Its memory does not grow with their number.

    Args:
        engines: How many engines answer a broadcast. By default it is learned.
        classes: Message classes by name, such as a schema's, to use instead of ts_wire's.
        observe: Gets the record of each request, call and state of an engine when that ends.
        tokenizer: A model's name, its folder or its `tokenizer.json`, to give tokens as text.
        patience: The seconds after which an engine that owes something in silence is stalled.
        alert: Gets each finding as it arises, with False. A fault that may pass, such as a stall,
            arises in `advance`, and is given again with True when it has cleared.

    Raises:
        CaptureError: The tokenizer cannot be loaded.
        ValueError: The patience is not a positive number.
    """

    HEADER = HEADER

    def __init__(
        self,
        *,
        engines: int | None = None,
        classes: Mapping[str, type[Wire]] | None = None,
        observe: RecordTaker | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        patience: float = PATIENCE,
        alert: Callable[[Finding, bool], None] | None = None,
    ) -> None:
        if not 0 < patience < math.inf:
            raise ValueError(f"patience must be a positive number of seconds, not {patience!r}")
        self._alerts = None if alert is None else Alerts(alert)
        settle = None if alert is None else self._settle
        self._catalog = Catalog(classes)
        self._detokenize = None if tokenizer is None else detokenizer(tokenizer)
        self._frontends = Frontends(
            Policy(engines, observe, self._detokenize, None, patience, settle)
        )
        self._findings, self._sequences = Findings(settle), EventSequences(settle)
        self._newer = NewerFields(self._findings)
        self._count = 0
        self._has_conversation = False
        self._start: float | None = None
        self._latest: float | None = None
        self._plans: dict[type, _Plan] = {}
        self._unknown_tags: set[str] = set()
        self._kinds_of_change: set[str] = set()
        self._early_changes: list[ConnectionChange] = []
        self._recent_changes: deque[ConnectionChange] = deque(maxlen=64)
        self._now = self._reviewed_at = -math.inf
        self._has_bad_time = False
        # The process at the end of each connection to a publisher.
        self._subscribers: dict[tuple[str | None, str | None], int] = {}
        self._ended_by: Coverage | None = None

    def feed(self, message: CapturedMessage) -> Entry:
        """Return the message's entry. If it does not decode, that has an `error`."""
        self._count = index = self._count + 1
        elapsed = time = message.time
        if time is None:
            pass
        elif abs(time) < _LARGEST_TIME:
            if self._start is None:
                self._start = time
            self._latest = elapsed = time - self._start
        else:
            self._note_bad_time(time, index)
            elapsed = time = None
        if message.changes or self._early_changes:
            self._take_changes(message.changes, time, index)
        dialect: Dialect = self._catalog.fallback
        value = self._catalog.decode_quickly(message)
        if value is None:
            dialect = self._catalog.dialect_of(message)
            tag, value, error = self._catalog.decode(message, dialect)
            if error is not None:
                entry = Entry(index, message, tag, None, error, message.engine, elapsed)
                entry._dialect = dialect
                self._undecodable(entry, dialect)
                return entry
        plan = self._plans.get(type(value)) or self._plan(type(value), dialect)
        tag, names_engine, has_structs, check, translate = plan
        engine = value.engine_index if names_engine else message.engine
        meaning = None if translate is None else translate(value)
        entry = Entry(
            index, message, tag, value, None, engine, elapsed,
            None, None, (), None, None, dialect, meaning,
        )  # fmt: skip
        if has_structs or getattr(value, "unknown_fields", None) is not None:
            self._newer.check(value, entry, dialect)
        if check is not None:
            for flaw in check(value, message):
                self._findings.about(entry, *flaw)
        if self._detokenize is not None:
            entry.texts = _texts_of(meaning, self._detokenize)
        # Nearly every message is an output, or has a type byte, at an address that is known.
        observer, socket = self._frontends.settled.get(message.address), message.socket
        is_plain = socket == "output" or (socket == "input" and len(message.frames[0]) == 1)
        if is_plain and observer is not None and meaning is not None:
            entry.frontend = observer.reporter.frontend
            if observer.process is None:
                observer.take(entry, meaning)
            else:
                observer.follow(entry, meaning)
        else:
            self._place(entry)
        return entry

    def advance(self, now: float, changes: Sequence[ConnectionChange] = ()) -> None:
        """Note that it is `now`, in Unix seconds, and that no message is missing until then.

        Args:
            changes: What has happened to connections since the latest message.
        """
        self._now = max(self._now, now)
        self._take_changes(changes, now, self._count + 1)
        if not changes and self._now - self._reviewed_at < _REVIEW_SECONDS:
            return
        self._reviewed_at, ending = self._now, self._ending(None, is_final=False)
        if self._alerts is not None:
            findings = Findings(most=_MOST_STANDING)
            self._conclude(findings, ending)
            self._alerts.review(findings.listed())

    def status(self, capture: "Capture | None" = None) -> Health:
        """Return how the engines are doing now or, given the capture, at its end."""
        ending = self._ending(capture, is_final=capture is not None or self._now == -math.inf)
        health = health_of(conditions_of(self._frontends.links(), ending.time))
        if capture is None or not health.is_well:
            return health
        if any(finding.rule in _BLIND_SPOTS for finding in capture.findings):
            return health._replace(
                is_well=False, text=f"{health.text}, but some traffic was not read"
            )
        return health

    def findings(self, capture: "Capture | None" = None) -> list[Finding]:
        """Return what is wrong if the conversation ends here, faults first.

        Given the capture that the messages came from, it adds that one's findings, and does not
        blame the peers for what the capture missed.
        """
        findings, ending = Findings(), self._ending(capture)
        if capture is not None:
            findings.absorb(capture._coverage.findings)
        findings.absorb(self._findings)
        self._conclude(findings, ending)
        addresses: dict[int, list[str]] = {}
        for link in self._frontends.observers:
            addresses.setdefault(link.reporter.frontend, []).extend(
                self._frontends.addresses_of(link)
            )
        if len(addresses) > 1:
            named = [f"{number} at {', '.join(own[:3])}" for number, own in addresses.items()]
            listed = "; ".join(named[:_FRONTENDS_NAMED])
            text = f"the capture holds {len(addresses)} frontends: {listed}"
            findings.remark("several-frontends", printable(text))
        return findings.listed()

    def unfinished(self, capture: "Capture | None" = None) -> list[Record]:
        """Return the records that `observe` has not got, since they are open if all ends here."""
        ending = self._ending(capture)
        observers = self._frontends.observers
        return [record for each in observers for record in each.unfinished(ending)]

    def _held_since(self, entry: Entry) -> int | None:
        since = (link.held_since() for link in self._frontends.links(entry.frontend or 1))
        return min(filter(None, since), default=None)

    def _conclude(self, findings: Findings, ending: CaptureEnd) -> None:
        has_gaps = ending.has_hidden_gaps or "gap" in self._kinds_of_change
        self._sequences.conclude(findings, has_gaps, ending.is_final)
        for link in self._frontends.observers:
            own, frontend = Findings(most=findings.most), link.reporter.frontend
            link.conclude(own, ending)
            findings.absorb(own, prefix=self._prefix(frontend), frontend=frontend)

    def _prefix(self, frontend: int | None) -> str:
        has_several = any(link.reporter.frontend > 1 for link in self._frontends.observers)
        return f"frontend {frontend}: " if has_several and frontend else ""

    def _settle(self, finding: Finding) -> None:
        assert self._alerts is not None
        self._alerts.settle(replace(finding, text=self._prefix(finding.frontend) + finding.text))

    def _ending(self, capture: "Capture | None", is_final: bool = True) -> CaptureEnd:
        coverage = Coverage() if capture is None else capture._coverage
        if coverage.last_changes and coverage is not self._ended_by:
            self._ended_by = coverage
            self._take_changes(coverage.last_changes, None, self._count + 1)
        stopped = self._elapsed_at(self._now if coverage.end_time is None else coverage.end_time)
        if is_final:
            self._take_changes((), None, self._count + 1)
        self._frontends.settle(None if is_final else (stopped or 0) - _PLACING_SECONDS)
        kinds = self._kinds_of_change
        return CaptureEnd(
            time=self._latest if stopped is None else max(stopped, self._latest or 0),
            is_stopped=stopped is not None,
            is_partial=coverage.joined_late or coverage.has_gaps or bool(kinds & {"joined", "gap"}),
            has_hidden_gaps=coverage.has_gaps and "gap" not in kinds,
            connections=coverage.engines if len(self._frontends.observers) == 1 else 0,
            is_final=is_final,
        )

    def _elapsed_at(self, time: float | None) -> float | None:
        if time is None or self._start is None or not abs(time) < _LARGEST_TIME:
            return None
        return time - self._start

    def _note_bad_time(self, time: float, index: int) -> None:
        if not self._has_bad_time:
            self._has_bad_time = True
            text = f"{time:.3g} is no time in Unix seconds; such messages are taken to have none"
            self._findings.fault("bad-time", text, index)

    def _take_changes(
        self, changes: Sequence[ConnectionChange], time: float | None, index: int
    ) -> None:
        """While a reader waits for a lost packet, a hang-up may overtake earlier messages."""
        due: list[ConnectionChange] = []
        early = self._early_changes
        for change in changes:
            is_ahead = time is not None and (change.time or 0) > time and change.kind == "closed"
            (early if is_ahead and len(early) < _MOST_REMEMBERED else due).append(change)
        while early and (time is None or (early[0].time or 0) <= time):
            self._change(early.pop(0), index)
        for change in due:
            self._change(change, index)

    def _change(self, change: ConnectionChange, index: int) -> None:
        # A change may be given to `advance`, and then ride on the next message too.
        if change.time is not None and self._now > -math.inf:
            if change in self._recent_changes:
                return
            self._recent_changes.append(change)
        if (
            self._start is None
            and change.kind == "closed"
            and abs(change.time or math.inf) < _LARGEST_TIME
        ):
            self._start = change.time
        self._kinds_of_change.add(change.kind)
        if change.socket != "events":
            self._frontends.change(change, index, self._elapsed_at(change.time))
        elif change.process is not None and len(self._subscribers) < _MOST_REMEMBERED:
            self._subscribers[change.address, change.peer] = change.process

    def _plan(self, cls: type, dialect: Dialect) -> _Plan:
        tag = dialect.tag_of(cls)
        plan = self._plans[cls] = (
            tag,
            fields.names_engine(cls),
            bool(self._newer.nested_in(cls)),
            dialect.check(tag, cls),
            dialect.translator(tag, cls),
        )
        return plan

    def _place(self, entry: Entry) -> None:
        meaning = entry._meaning
        self._has_conversation |= entry.message.socket is not None
        if isinstance(meaning, meanings.CacheEvents):
            self._sequences.add(entry, meaning)
        elif isinstance(meaning, meanings.FleetReport):
            process = self._subscribers.get((entry.message.address, entry.message.peer))
            own = [link for link in self._frontends.links() if link.process == process]
            if len(own) == 1 and entry.message.socket is not None:
                own[0].follow(entry, meaning)
        elif entry.message.socket not in (None, "events"):
            self._frontends.take(entry)
        elif isinstance(meaning, meanings.Rows):
            judge_alone(entry, meaning, self._findings)

    def _undecodable(self, entry: Entry, dialect: Dialect) -> None:
        text, message = printable(str(entry.error)), entry.message
        is_unknown = isinstance(entry.error, UnknownTagError) and len(entry.error.path) == 1
        if not (is_unknown and message.socket is not None):
            self._findings.about(entry, "unknown-tag" if is_unknown else "undecodable", text)
        elif entry.tag not in self._unknown_tags and len(self._unknown_tags) < _MOST_REMEMBERED:
            self._unknown_tags.add(entry.tag)
            text = f"a newer peer, or a mistyped tag: {text.removeprefix('Message: ')}"
            self._findings.about(entry, "unknown-tag", text, is_fault=False)
        if message.socket is not None:
            # A readable tag still tells which call this is, or answers.
            entry._meaning = dialect.meaning_of_broken(entry.tag, shapes.payload_of(message.frames))
            self._place(entry)
            if entry._meaning is None and not is_unknown and entry.frontend is not None:
                for link in self._frontends.links(entry.frontend):
                    link.doubt()


def _texts_of(
    meaning: meanings.Meaning | None, detokenize: Callable[[Sequence[int]], str]
) -> dict[str, str]:
    return {rid: detokenize(ids) for rid, ids in meanings.tokens_of(meaning)}
