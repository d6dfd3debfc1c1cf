"""Picks the messages about some requests, with the calls that overlap them."""

from collections import deque
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from ts_wire.capture.frontends.entry import Entry
from ts_wire.observer import meanings

_CONTROL_KEPT = 256
_MOST_OPEN = 200_000


def matches(name: str, pattern: str) -> bool:
    return name == pattern or ("*" in pattern and fnmatchcase(name, pattern))


def matches_rid(rid: str, pattern: str) -> bool:
    """Also take an id as a line shows it: in quotes, and with `...` for its middle."""
    is_quoted = len(pattern) > 1 and pattern[0] == pattern[-1] and pattern[0] in "'\""
    shown = pattern[1:-1] if is_quoted else pattern
    head, dots, tail = shown.replace("\u2026", "...").partition("...")
    if dots:
        spellings = rid, repr(rid)[1:-1]
        return any(each.startswith(head) and each[len(head) :].endswith(tail) for each in spellings)
    return matches(rid, pattern) or shown in (rid, repr(rid)[1:-1])


class RequestFilter:
    """An operation overlaps a request if it comes while that runs, or still holds when it starts.

    Args:
        held_since: Gives the earliest call by which an entry's engines are held now, if any.
    """

    def __init__(self, patterns: Iterable[str], held_since: Callable[[Entry], int | None]) -> None:
        self._patterns, self._held_since = list(patterns), held_since
        self._open: dict[str, Entry] = {}
        self._passed: deque[Entry] = deque(maxlen=_CONTROL_KEPT)
        self._shown_calls: deque[int] = deque(maxlen=_CONTROL_KEPT)

    def wants(self, rid: str) -> bool:
        return any(matches_rid(rid, pattern) for pattern in self._patterns)

    def pick(self, entry: Entry) -> list[Entry]:
        """Return the entries to show now: this one, after any earlier ones that it makes matter."""
        meaning = entry._meaning
        if isinstance(meaning, _CONTROL):
            if entry.reply_to in self._shown_calls or self._overlaps(entry):
                return self._show([entry])
            self._passed.append(entry)
            return []
        if isinstance(meaning, meanings.Cancellation) and meaning.rids is None:
            was_open, self._open = self._open, {}
            return [entry] if was_open else []
        rids = [rid for rid in entry.rids if self.wants(rid)]
        if not rids:
            return []
        if isinstance(meaning, (meanings.Jobs, meanings.Rows)) and len(self._open) < _MOST_OPEN:
            self._open.update(dict.fromkeys(rids, entry))
        for rid in _ended_by(meaning):
            self._open.pop(rid, None)
        return [*self._in_force(entry), entry] if isinstance(meaning, meanings.Jobs) else [entry]

    def _overlaps(self, control: Entry) -> bool:
        return any(_share_engine(control, entry) for entry in self._open.values())

    def _in_force(self, job: Entry) -> list[Entry]:
        """Return the calls that a job finds unanswered or in force, with their replies."""
        passed = [each for each in self._passed if _share_engine(each, job)]
        answered = {each.reply_to for each in passed}
        since = self._held_since(job) or job.index
        found = [
            each
            for each in passed
            if each.index >= since
            or (isinstance(each._meaning, meanings.CallSent) and each.index not in answered)
        ]
        for each in found:
            self._passed.remove(each)
        return self._show(found)

    def _show(self, entries: list[Entry]) -> list[Entry]:
        self._shown_calls.extend(each.index for each in entries if each.reply_to is None)
        return entries


_CONTROL = (meanings.CallSent, meanings.CallAnswered, meanings.Registration, meanings.Exit)


def _share_engine(one: Entry, other: Entry) -> bool:
    frontends, engines = {one.frontend, other.frontend}, {one.engine, other.engine}
    return len(frontends - {None}) < 2 and len(engines - {None}) < 2


def _ended_by(meaning: meanings.Meaning | None) -> Iterable[str]:
    if isinstance(meaning, meanings.Rows):
        rows = zip(meaning.batch.rids or (), meaning.batch.finished_reasons, strict=False)
        return [rid for rid, reason in rows if reason]
    return meanings.rids_of(meaning) if isinstance(meaning, meanings.Cancellation) else ()
