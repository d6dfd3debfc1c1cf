"""Decodes the messages of a capture one by one, and finds the faults of their conversations."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias, final

from ts_wire.capture.coverage import Coverage
from ts_wire.capture.dialects import fields, shapes
from ts_wire.capture.dialects.decoding import Catalog
from ts_wire.capture.dialects.dialect import Check, Dialect, Translator
from ts_wire.capture.frontends.entry import HEADER, Entry
from ts_wire.capture.frontends.newer import NewerFields
from ts_wire.capture.frontends.placement import Frontends
from ts_wire.capture.frontends.sequences import EventSequences
from ts_wire.capture.frontends.tokenizer import detokenizer
from ts_wire.capture.message import CapturedMessage, ConnectionChange
from ts_wire.errors import UnknownTagError
from ts_wire.observer import meanings
from ts_wire.observer.events import Ending, Policy
from ts_wire.observer.findings import Finding, Findings
from ts_wire.observer.observer import judge_alone
from ts_wire.observer.records import Record, RecordTaker
from ts_wire.wire import Wire
from ts_wire.wording import printable

if TYPE_CHECKING:
    from ts_wire.capture.formats.sources import Capture

_MOST_REMEMBERED = 4096
_FRONTENDS_NAMED = 16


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

    Raises:
        CaptureError: The tokenizer cannot be loaded.
    """

    HEADER = HEADER

    def __init__(
        self,
        *,
        engines: int | None = None,
        classes: Mapping[str, type[Wire]] | None = None,
        observe: RecordTaker | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
    ) -> None:
        self._catalog = Catalog(classes)
        self._detokenize = None if tokenizer is None else detokenizer(tokenizer)
        self._frontends = Frontends(Policy(engines, observe, self._detokenize))
        self._findings, self._sequences = Findings(), EventSequences()
        self._newer = NewerFields(self._findings)
        self._count = self._pasted = 0
        self._start: float | None = None
        self._latest: float | None = None
        self._plans: dict[type, _Plan] = {}
        self._unknown_tags: set[str] = set()
        self._kinds_of_change: set[str] = set()
        self._early_changes: list[ConnectionChange] = []
        self._ended_by: Coverage | None = None

    def feed(self, message: CapturedMessage) -> Entry:
        """Return the message's entry. If it does not decode, that has an `error`."""
        self._count = index = self._count + 1
        elapsed = time = message.time
        if time is not None:
            if self._start is None:
                self._start = time
            self._latest = elapsed = time - self._start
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
            entry.texts = {rid: self._detokenize(ids) for rid, ids in meanings.tokens_of(meaning)}
        # Nearly every message is an output, or has a type byte, at an address that is known.
        observer, socket = self._frontends.settled.get(message.address), message.socket
        is_plain = socket == "output" or (socket == "input" and len(message.frames[0]) == 1)
        if is_plain and observer is not None and meaning is not None:
            entry.frontend = observer.reporter.frontend
            observer.take(entry, meaning)
        else:
            self._place(entry)
        return entry

    def findings(self, capture: "Capture | None" = None) -> list[Finding]:
        """Return what is wrong if the conversation ends here, faults first.

        Given the capture that the messages came from, it adds that one's findings, and does not
        blame the peers for what the capture missed.
        """
        coverage = Coverage() if capture is None else capture._coverage
        findings, ending = Findings(), self._ending(coverage)
        findings.absorb(coverage.findings)
        findings.absorb(self._findings)
        has_gaps = coverage.has_gaps or "gap" in self._kinds_of_change
        findings.absorb(self._sequences.findings, "or else the capture has" if has_gaps else "")
        observers = self._frontends.observers
        for observer in observers:
            own = Findings()
            observer.conclude(own, ending)
            name = f"frontend {observer.reporter.frontend}: "
            findings.absorb(own, prefix=name if len(observers) > 1 else "")
        if len(observers) > 1:
            named = (
                f"{each.reporter.frontend} at {', '.join(self._frontends.addresses_of(each)[:3])}"
                for each in observers[:_FRONTENDS_NAMED]
            )
            text = f"the capture holds {len(observers)} frontends: {'; '.join(named)}"
            findings.remark("several-frontends", printable(text))
        return findings.listed()

    def unfinished(self, capture: "Capture | None" = None) -> list[Record]:
        """Return the records that `observe` has not got, since they are open if all ends here."""
        ending = self._ending(Coverage() if capture is None else capture._coverage)
        observers = self._frontends.observers
        return [record for each in observers for record in each.unfinished(ending)]

    @property
    def _has_conversation(self) -> bool:
        return self._count > self._pasted

    def _held_since(self, entry: Entry) -> int | None:
        return self._frontends.observers[(entry.frontend or 1) - 1].held_since()

    def _ending(self, coverage: Coverage) -> Ending:
        if coverage.last_changes and coverage is not self._ended_by:
            self._ended_by = coverage
            self._take_changes(coverage.last_changes, None, self._count + 1)
        self._take_changes((), None, self._count + 1)
        self._frontends.settle()
        stopped = self._elapsed_at(coverage.end_time)
        kinds = self._kinds_of_change
        return Ending(
            time=self._latest if stopped is None else max(stopped, self._latest or 0),
            is_stopped=stopped is not None,
            is_partial=coverage.joined_late or coverage.has_gaps or bool(kinds & {"joined", "gap"}),
            has_hidden_gaps=coverage.has_gaps and "gap" not in kinds,
            connections=coverage.engines if len(self._frontends.observers) == 1 else 0,
        )

    def _elapsed_at(self, time: float | None) -> float | None:
        return None if time is None or self._start is None else time - self._start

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
        self._kinds_of_change.add(change.kind)
        if change.socket != "events":
            self._frontends.change(change, index, self._elapsed_at(change.time))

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
        self._pasted += entry.message.socket is None
        if isinstance(meaning, meanings.CacheEvents):
            self._sequences.add(entry, meaning)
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
                self._frontends.observers[entry.frontend - 1].doubt()
