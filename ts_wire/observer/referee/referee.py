"""Is told what went to an engine and what came back, and names the rules that were broken.

It claims only what it can know. Requests and outputs cross on the wire, so a request binds the
engine only once a reply shows that it was read: tokens are forbidden from a pause's reply, not from
the pause. After a gap, or for a request that began unseen, it judges only what the rows themselves
show. The caller numbers the messages from 1, in the order in which the frontend saw them, and pairs
each reply with its request.

`Follower` keeps an engine's state, and `Tally` a request's counts. Nearly all rows are
healthy, so `batch` passes those with a few comparisons, and only the others get a closer look.
"""

from collections.abc import Callable, Hashable, Iterable
from itertools import islice, repeat
from math import inf
from typing import Any

from ts_wire.messages.control_families import ControlRequest
from ts_wire.observer.referee.breaches import Breach
from ts_wire.observer.referee.operations import Ask, Follower, starts_drain
from ts_wire.observer.referee.refusals import cause_of_refusal
from ts_wire.observer.referee.standing import Cause, Standing
from ts_wire.observer.referee.tally import Row, Tally, finish_reason
from ts_wire.rules import states
from ts_wire.rules.states import Revision
from ts_wire.text import quoted

ALL: Hashable = object()
_MOST_RUNNING, _MOST_ENDED, _MOST_ASKS, _MOST_ENGINES = 200_000, 20_000, 4096, 4096


class Referee:
    """Judges the traffic of one frontend, in bounded memory.

    An `engine` is its index on the gateway link, or None for all the ranks of the internal link.

    Attributes:
        revision: None claims only what holds in every revision.
        from_start: No message is missing so far, back to when the engines started.
    """

    def __init__(
        self,
        report: Callable[[Breach], None],
        revision: Revision | None = None,
        from_start: bool = False,
    ) -> None:
        self.revision, self.from_start = revision, from_start
        self._report = report
        self._engines: dict[Hashable, Follower] = {}
        self._asks: dict[int, Ask] = {}
        self._running: dict[str, Tally] = {}
        # Two generations, so that the most recent are remembered in bounded memory.
        self._ended: dict[str, Tally] = {}
        self._ended_earlier: dict[str, Tally] = {}
        self._epoch = 0

    def job(self, index: int, request: Any, engine: Hashable = None) -> None:
        rid = request.rid
        if not isinstance(rid, str):
            return
        follower = self._engines.get(engine) or self._follower(engine)
        tally = Tally(index, follower, self._epoch, request)
        if (twin := self._running.get(rid)) is not None:
            tally.is_shared, tally.is_plain = True, False
            if twin.engine is tally.engine and twin.epoch == self._epoch:
                text = f"request {quoted(rid)} was sent again while it was running"
                self._report(Breach("duplicate-id", text, index, (twin.index,), rid, True))
        elif (earlier := self._ended.get(rid) or self._ended_earlier.get(rid)) is not None:
            # Rows of the aborted request may still be on their way.
            tally.is_shared = earlier.is_shared or earlier.aborted_at > earlier.engine.read_up_to
            tally.is_plain = not tally.is_shared
        self._start(rid, tally)

    def abort(self, index: int, rids: Iterable[str] | None) -> None:
        """Note that the frontend has aborted these requests, or all."""
        for rid in list(self._running) if rids is None else rids:
            tally = self._running.get(rid)
            if tally is None and rid not in self._ended and rid not in self._ended_earlier:
                # Its job came before the first message, and nothing says to which engine.
                tally = Tally(index, Follower(self._report, False, False), self._epoch)
            if tally is not None:
                tally.aborted_at = index
                self._end(rid, tally)

    def control(
        self,
        index: int,
        request: ControlRequest[Any],
        engine: Hashable = None,
        replies: int | None = 1,
    ) -> None:
        """Note a request that `replies` ranks answer. None, for unsure, leads to no claims."""
        follower = self._engines.get(engine) or self._follower(engine)
        follower.is_one_rank = replies == 1 or engine is not None
        self._asks[index] = follower.ask(index, request, replies)
        if len(self._asks) > _MOST_ASKS:
            oldest = self._asks.pop(next(iter(self._asks)))
            oldest.engine.forget(oldest)

    def reply(self, index: int, asked_at: int, reply: Any) -> None:
        ask = self._asks.get(asked_at)
        if ask is None:
            return
        is_draining = ask is ask.engine.drain
        if ask.engine.answer(ask, index, reply, self.revision):
            del self._asks[asked_at]
            if is_draining and ask.is_alone and all(ask.answers):
                self._judge_drain(ask, index)

    def batch(
        self, index: int, batch: Any, engine: Hashable = None, time: float | None = None
    ) -> None:
        """Judge a batch of either link. One with ragged tokens or reasons counts as a gap."""
        rids, tokens, reasons = batch.rids or (), batch.output_ids or (), batch.finished_reasons
        prompts, counts, cached = batch.prompt_tokens, batch.completion_tokens, batch.cached_tokens
        values, ids = batch.output_token_logprobs_val, batch.output_token_logprobs_idx
        size = len(rids)
        if not size == len(tokens) == len(reasons):
            self._epoch += 1
            return
        if not size == len(prompts) == len(counts) == len(cached):
            prompts, counts, cached = _or_zeros(size, prompts, counts, cached)
        if not size == len(values) == len(ids):
            # A column that is filled only for some requests does not say for which.
            values = ids = repeat(None if values or ids else [])
        running, epoch = self._running, self._epoch
        rows = zip(rids, tokens, reasons, prompts, counts, cached, values, ids)  # noqa: B905
        for rid, new, reason, prompt, count, reused, scores, scored in rows:
            tally = running.get(rid)
            if tally is not None and tally.is_plain and tally.row_epoch == epoch:
                total, follower = tally.count + len(new), tally.engine
                if (
                    (count == total + tally.skew or not count)
                    and total <= tally.most
                    and prompt == tally.prompt
                    and 0 <= reused <= prompt
                    and follower.silenced_by is None
                    and follower.drain is None
                    and (not reason or (finish_reason(reason) == "length" and not tally.skew))
                    and (
                        scored == new and len(scores) == len(new) and sum(scores) < inf
                        if scores
                        else not (scored or tally.wants_logprobs)
                    )
                ):
                    for token in new:
                        if token < 0 or token in tally.stops:
                            break
                    else:
                        if follower.read_up_to < tally.index and follower.is_one_rank:
                            follower.read_up_to = tally.index
                        tally.count, tally.last_row = total, index
                        if reason:
                            self._end(rid, tally)
                        continue
            row = Row(rid, new, reason, prompt, count, reused, scores, scored)
            self._look_closer(index, row, tally, engine, time)

    def gap(self, engine: Hashable = ALL) -> None:
        """Note that messages may be missing, or could not be read."""
        self._epoch += 1
        self.from_start = False
        for follower in self._engines.values() if engine is ALL else [self._follower(engine)]:
            follower.forget()

    def restarted(self, engine: Hashable) -> None:
        """Note that a fresh engine has taken this one's place."""
        gone = self._engines.pop(engine, None)
        for rid in [rid for rid, tally in self._running.items() if tally.engine is gone]:
            # The newcomer may be handed what was sent while nobody was there.
            self._running[rid].is_shared = True
            self._end(rid, self._running[rid])
        self._engines[engine] = Follower(self._report, True, engine is not None)

    def state(self, engine: Hashable = None) -> Standing:
        return self._follower(engine).standing

    def holder(self, rid: str) -> Cause | None:
        """Return what keeps a request from running."""
        tally = self._running.get(rid)
        if tally is None:
            return None
        return tally.engine.standing.holds(tally.index if tally.is_known else 0)

    def waits_for(self, asked_at: int) -> list[str]:
        """Return the requests that a pending pause or release waits for."""
        ask = self._asks.get(asked_at)
        return self._admitted(ask.engine) if ask is not None and starts_drain(ask.request) else []

    def why_refused(self, asked_at: int) -> Cause | None:
        """Return the rulebook's reason for a refusal that is about to be passed to `reply`."""
        ask = self._asks.get(asked_at)
        if ask is None:
            return None
        pinning = self._admitted(ask.engine) if states.flushes(ask.request) else []
        return cause_of_refusal(ask, [self._running[rid].index for rid in pinning], self.revision)

    def _follower(self, engine: Hashable) -> Follower:
        follower = self._engines.get(engine)
        if follower is None:
            follower = Follower(self._report, self.from_start, engine is not None)
            if len(self._engines) < _MOST_ENGINES:
                self._engines[engine] = follower
        return follower

    def _admitted(self, engine: Follower) -> list[str]:
        closed_since = engine.standing.closed_since
        return [
            rid
            for rid, tally in self._running.items()
            if tally.engine is engine
            and (tally.count or closed_since is None or tally.index < closed_since)
        ]

    def _look_closer(
        self, index: int, row: Row, tally: Tally | None, engine: Hashable, time: float | None
    ) -> None:
        if tally is None:
            if (ended := self._ended.get(row.rid) or self._ended_earlier.get(row.rid)) is not None:
                is_sure = not ended.is_shared and ended.epoch == self._epoch
                if is_sure and (complaint := ended.late_row(time)):
                    self._blame(ended, row.rid, *complaint, index, ended.aborted_at)
                return
            tally = Tally(index, self._follower(engine), self._epoch)
            self._start(row.rid, tally)
            if self.from_start:
                self._blame(tally, row.rid, "unknown-request", "it was never sent", index)
        for rule, text in tally.add(row, self._epoch, self.revision):
            self._blame(tally, row.rid, rule, text, index)
        follower = tally.engine
        if tally.is_known and not tally.is_shared:
            if follower.is_one_rank:
                follower.read_up_to = max(follower.read_up_to, tally.index)
            if row.tokens and finish_reason(row.reason) != "abort":
                self._judge_silence(index, row.rid, tally)
        tally.last_row = index
        tally.is_plain = not (tally.stop_position or tally.is_shared)
        if row.reason:
            self._end(row.rid, tally)

    def _judge_silence(self, index: int, rid: str, tally: Tally) -> None:
        engine = tally.engine
        if engine.drain is not None and engine.drain.index < tally.index:
            engine.drain.intruder = engine.drain.intruder or (rid, index)
        if engine.silenced_by and (complaint := tally.broken_silence(engine.silenced_by[0])):
            self._blame(tally, rid, *complaint, index, *engine.silenced_by)

    def _judge_drain(self, ask: Ask, index: int) -> None:
        name = "release" if isinstance(ask.request, states.Release) else "pause"
        for rid, tally in self._running.items():
            is_sure = tally.is_known and not tally.is_shared and tally.epoch == self._epoch
            if is_sure and tally.engine is ask.engine and tally.count:
                text = f"it was still running when the {name} was answered"
                self._blame(tally, rid, "early-pause-reply", text, index, ask.index)
                return
        if ask.intruder is not None:
            rid, row = ask.intruder
            text = f"request {quoted(rid)}: it came after the {name}, and ran instead of being held"
            self._report(Breach("tokens-while-paused", text, row, (ask.index, index), rid))

    def _blame(self, tally: Tally, rid: str, rule: str, text: str, index: int, *more: int) -> None:
        """Report a rule once for each request."""
        if rule not in tally.blamed:
            tally.blamed += (rule,)
            evidence = tuple(sorted({tally.index, tally.last_row, *more} - {0, index}))
            self._report(Breach(rule, f"request {quoted(rid)}: {text}", index, evidence, rid))

    def _start(self, rid: str, tally: Tally) -> None:
        self._running[rid] = tally
        if len(self._running) > _MOST_RUNNING:
            for oldest in list(islice(self._running, _MOST_RUNNING // 2)):
                del self._running[oldest]
            self.from_start = False

    def _end(self, rid: str, tally: Tally) -> None:
        self._running.pop(rid, None)
        tally.params = None
        if len(self._ended) >= _MOST_ENDED:
            self._ended_earlier, self._ended = self._ended, {}
        self._ended[rid] = tally


def _or_zeros(size: int, *columns: list[int]) -> list[Iterable[int]]:
    """A count of 0 is an absent one."""
    return [column if len(column) == size else repeat(0) for column in columns]
