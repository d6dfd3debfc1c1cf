"""Tells a stalled engine from an idle one, by keeping the clock of each engine's silence.

How it works. The wait for tokens belongs to the engine, not to a request. When a caller gives up,
the clock only stops, and it goes on with the next request. So a hang is seen even if every caller
times out before the patience is over. Only a token sets the clock back, or the end of a pause.

Nothing runs on a timer. `look` asks `Debts` what is stalled at a given time. `check` asks the same
just before a message changes the books after a long silence, and keeps the answer until the engine
recovers. So a recording gives the outages that watching live did.
"""

from collections.abc import Iterator

from ts_wire.observer.calls import Calls
from ts_wire.observer.debts import Debts, Outlook
from ts_wire.observer.engines import Engines, ObservedEngine
from ts_wire.observer.events import Event
from ts_wire.observer.findings import Finding, Moment
from ts_wire.observer.meanings import LoadReport
from ts_wire.observer.records import StateRecord
from ts_wire.observer.reporter import Reporter
from ts_wire.observer.request import ObservedRequest
from ts_wire.observer.requests import Requests
from ts_wire.observer.silence import Outage, Silence, time_of
from ts_wire.text import counted
from ts_wire.wording import duration_text

# These are shares of the patience. A caller that leaves sooner has hung up, not given up.
_GIVING_UP = 0.1
# A break this short between one caller and the next does not stop the clock.
_SHORT_BREAK = 0.2
# A rank that has sent no report for this long has probably stopped.
_MISSED_REPORTS = 0.3
# Thousands of callers may give up at once, and one check does for all.
_BETWEEN_CHECKS = 0.01
_MOST_RANKS = 4096


class Watchdog:
    """Is told of each message before the other books are. `now` is the time of the latest."""

    def __init__(
        self, reporter: Reporter, engines: Engines, requests: Requests, calls: Calls
    ) -> None:
        self.now, self.patience = 0.0, reporter.policy.patience
        self.debts = Debts(self.patience, engines, requests, calls)
        self._reporter, self._engines, self._requests = reporter, engines, requests
        self._rank_recovered_at = -1.0

    def request(self, event: Event, engine: ObservedEngine) -> None:
        """Start the clock of an engine that has had no request, or let it go on."""
        silence = engine.silence
        left_at, waited, had_output = silence.last_abort
        idle = self.now - left_at
        if silence.outage is not None and silence.outage.debt == "tokens":
            return
        if not silence.gave_up or silence.at is None or (had_output and idle >= self.patience):
            silence.since, silence.at, silence.gave_up = self.now, event, 0
        elif idle > min(waited, self.patience * _SHORT_BREAK):
            silence.since += idle

    def abort(self, request: ObservedRequest) -> None:
        now, least = self.now, self.patience * _GIVING_UP
        heard_at = now if request.heard_at is None else request.heard_at
        if now - heard_at >= least and request.engine.key is None:
            self._assign(request, now)
        silence = request.engine.silence
        waited = now - max(silence.since, heard_at)
        silence.gave_up += waited >= least
        if silence.gave_up:
            silence.last_abort = now, waited, request.outputs > 0
            self.check_again(request.engine)

    def tokens(self, event: Event, engine: ObservedEngine) -> None:
        now, silence, pool = self.now, engine.silence, self._engines.pool
        long_ago = now - self.patience
        if silence.outage or silence.heard_at <= long_ago or silence.since <= long_ago:
            self._check(engine)
            self._recover(event, engine)
        silence.since = silence.heard_at = now
        silence.at, silence.gave_up = event, 0
        if pool is not engine and (pool.requests or pool.silence.gave_up):
            # Any rank may have the requests that have had no output yet.
            self.tokens(event, pool)

    def sign_of_life(self, event: Event, engine: ObservedEngine) -> None:
        """Take a message that pays any debt but that of tokens."""
        silence = engine.silence
        if self.now - silence.heard_at >= self.patience:
            self._check(engine)
        if silence.outage is not None and silence.outage.debt != "tokens":
            self._recover(event, engine)
        elif silence.gave_up and not engine.has_requests and not engine.is_held:
            self.restart(event, engine)
        silence.heard_at, silence.invited = self.now, None

    def report(self, event: Event, engine: ObservedEngine, report: LoadReport) -> None:
        if not report.is_periodic:
            (self.tokens if report.running else self.sign_of_life)(event, engine)
            return
        silence = engine.silence
        if silence.reported is not None and self.now - time_of(silence.reported) >= self.patience:
            self._check(engine)
        silence.reported = event
        if silence.outage is not None and silence.outage.debt == "report":
            self._close(event, engine)
            silence.moved = event
            self.tokens(event, engine)
        for rank in range(min(engine.number or 0, _MOST_RANKS)) if silence.report is None else ():
            # Ranks count from 0, so the lower ones exist and owe their reports too.
            lower = self._engines.meet(rank).silence
            lower.reported = lower.reported or event
        self.load(event, engine, report)

    def load(self, event: Event, engine: ObservedEngine, report: LoadReport) -> None:
        """Take a report that comes whether or not the engine gets on, so only a change is work."""
        silence, before = engine.silence, engine.silence.report or report
        has_moved = before.running != report.running or before.pages != report.pages
        has_emptied = before.waiting and not report.running + report.waiting
        if (has_moved or has_emptied) and not engine.is_held:
            self.tokens(event, engine)
            silence.moved = event
        elif before is report or not before.running + before.waiting:
            silence.moved = event
        silence.report = report

    def restart(self, event: Event, engine: ObservedEngine) -> None:
        """Set the clock back, since what held the engine is over."""
        self._recover(event, engine)
        engine.silence.moved = event
        engine.silence.since, engine.silence.at, engine.silence.gave_up = self.now, event, 0

    def check_again(self, engine: ObservedEngine) -> None:
        """Note an outage before a message hides it, such as the last abort, a load or a resume."""
        silence = engine.silence
        is_recent = 0 <= self.now - silence.checked_at < self.patience * _BETWEEN_CHECKS
        if not is_recent and self.now - silence.since >= self.patience:
            silence.checked_at = self.now
            self._check(engine)

    def end(self, at: Moment, engine: ObservedEngine) -> None:
        """Close the books of an engine that has died."""
        self._check(engine)
        self._close(at, engine, has_died=True)
        fresh = Silence(since=self.now, at=at)
        for each in engine.twins:
            each.silence = fresh

    def look(self, now: float | None) -> Outlook:
        outlook, pool = Outlook(self.debts.owed_calls()), self._engines.pool
        for request in list(pool.requests.values()) if now is not None and pool.key is None else ():
            if now is None or now - (request.heard_at or 0) < self.patience:
                break
            self._assign(request, now)
        for engine in self._engines.all():
            outage = engine.silence.outage
            if outage is None and now is not None:
                outage = self.debts.outage_of(engine, now, outlook)
            # The pool comes last. If a rank is named, its outage is the pool's too.
            if outage is not None and not (engine.key is None and outlook.outages):
                outlook.outages[engine] = outage
        return outlook

    def standing(self, now: float, outlook: Outlook) -> Iterator[Finding]:
        """Yield the stalls, and the long pauses: in those a frontend may send no request at all."""
        everyone = self._engines.all()
        for engine in everyone:
            hold = engine.state.likely.hold
            if outage := outlook.outages.get(engine):
                # Twins share their wait for tokens, and the first speaks for all.
                if outage.debt == "tokens" and engine is not engine.twins[0]:
                    continue
                text = f"is stalled: {self.reason(engine, now, outlook)}"
                yield _finding(engine, outage, now, text, is_fault=True)
            elif hold and hold.start is not None and hold.state != "draining" and not engine.death:
                start = max(hold.start, self.debts.explained_until(engine, outlook.calls))
                if now - start >= self.patience and (engine.key is not None or len(everyone) == 1):
                    seconds = now - hold.start
                    text = f"{engine.name} has been {hold.state} for {duration_text(seconds)}"
                    yield Finding(
                        "left-paused", f"{text}, and no load is under way", False, hold.index,
                        elapsed=hold.start, engine=engine.number, seconds=seconds,
                    )  # fmt: skip

    def reason(self, engine: ObservedEngine, now: float, outlook: Outlook) -> str:
        outage, silence = outlook.outages[engine], engine.silence
        is_silent = silence.heard_at <= outage.start and silence.reported is None
        text = f"it owes {outage.owed}, and {'has been silent' if is_silent else 'none has come'}"
        text += f" for {duration_text(now - outage.start)}"
        # The clock may have stood still since that message, or a load may have excused a part.
        if outage.start - time_of(outage.at) < self.patience * _GIVING_UP:
            text += f", since #{outage.at.index}"
        if outage.debt != "report" and silence.reported is not None and outage.cause is None:
            stopped = (e.name for e, other in outlook.outages.items() if other.debt == "report")
            text += f"; it still reports, so it may be waiting for {next(stopped, 'another rank')}"
        return text + _aftermath(engine, outage)

    def record(self, engine: ObservedEngine, outage: Outage, now: float | None) -> StateRecord:
        likely, index = engine.state.likely, outage.at.index
        record = likely.open("stalled", f"owes {outage.owed}", engine.number, index, outage.start)
        record.end = now
        return record

    def _check(self, engine: ObservedEngine) -> None:
        if engine.silence.outage is None:
            outlook = Outlook(self.debts.owed_calls())
            engine.silence.outage = self.debts.outage_of(engine, self.now, outlook)

    def _recover(self, event: Event, engine: ObservedEngine) -> None:
        # Reports name their rank, but outputs may be numbered by connection: only a report counts.
        if engine.silence.outage is not None and engine.silence.outage.debt != "report":
            self._close(event, engine)

    def _close(self, at: Moment, engine: ObservedEngine, has_died: bool = False) -> None:
        outage, engine.silence.outage = engine.silence.outage, None
        is_fault = has_died or engine.silence.gave_up > 0
        if outage is None or (engine.key is None and self._rank_recovered_at > outage.start):
            return
        if is_fault and engine.key is not None:
            self._rank_recovered_at = self.now
        record = self.record(engine, outage, self.now)
        record.last_index = at.index
        self._reporter.record(record)
        # A pause that passes without harm has a remark of its own.
        if is_fault or outage.cause is None:
            text = f"was stalled for {duration_text(self.now - outage.start)}, from "
            text += f"#{outage.at.index} {'until it died' if has_died else f'to #{at.index}'}"
            text += f": it owed {outage.owed}{_aftermath(engine, outage)}"
            self._reporter.findings.add(_finding(engine, outage, self.now, text, is_fault))

    def _assign(self, request: ObservedRequest, now: float) -> None:
        """Give a request that no rank has begun to the one rank that is likely to hold it.

        That is one whose reports have stopped. Or, if later requests have overtaken this one for
        the whole patience, one that has been silent all that time.
        """
        ranks, sent_at = self._engines.present.values(), request.elapsed or 0
        overdue = now - self.patience * _MISSED_REPORTS
        silent = [e for e in ranks if e.silence.reported and time_of(e.silence.reported) <= overdue]
        if not silent and now - sent_at >= self.patience:
            is_overtaken = request.index < self._requests.last_begun
            silent = [each for each in ranks if is_overtaken and each.silence.heard_at < sent_at]
        if len(silent) == 1 and len(ranks) > 1 and not request.outputs:
            (rank,) = silent
            if not rank.requests and not rank.silence.gave_up:
                rank.silence.since, rank.silence.at = sent_at, request
            rank.take(request)


def _aftermath(engine: ObservedEngine, outage: Outage) -> str:
    gave_up = engine.silence.gave_up
    cause = f"; {outage.cause}" if outage.cause else ""
    return cause + (f"; {counted(gave_up, 'caller')} gave up" if gave_up else "")


def _finding(
    engine: ObservedEngine, outage: Outage, now: float, text: str, is_fault: bool
) -> Finding:
    at, evidence = outage.at, outage.cause.evidence if outage.cause else ()
    return Finding(
        "engine-stalled" if is_fault else "stall", f"{engine.name} {text}", is_fault,
        at.index, outage.rid, evidence, at.elapsed, engine.number, seconds=now - outage.start,
    )  # fmt: skip
