"""Pairs calls with their replies, as an onlooker must.

How it works. A call by name has an id that its reply repeats, so that is a look-up. A tagged reply
names neither its call nor its engine. All that it has is its type and the connection that it came
on, so it goes to the oldest call of that type which its engine has not yet answered. There are
three exceptions.

- A refusal of a pause or release goes to the second oldest, since it overtakes one that drains.
- A call from before its engine died, or from before a gap in the capture, comes last. Its reply
  is probably lost, and must not shift every later pair.
- Where even the connection is unknown, replies are counted off against the number of engines.

On the gateway link each engine is asked separately. Equal messages to different engines, one after
the other, are taken as one call, so that we can tell when the ranks disagree. On the internal
link one call is answered by every rank, and their number may be sure only at the end. So the
verdict on a broadcast waits until then: meanwhile we count how many got each number of replies, and
keep a few of each to name.
"""

from collections import Counter, deque
from collections.abc import Hashable, Iterator
from itertools import islice
from operator import attrgetter

from ts_wire.observer.call import ObservedCall, ObservedReply
from ts_wire.observer.engines import Engines, ObservedEngine
from ts_wire.observer.events import CaptureEnd, Event, is_addressed
from ts_wire.observer.findings import MOST_OF_A_RULE, Findings
from ts_wire.observer.likely_state import Cause
from ts_wire.observer.meanings import CallAnswered, CallSent
from ts_wire.observer.reporter import Reporter
from ts_wire.observer.state import Delivery
from ts_wire.rules import states
from ts_wire.wording import value_text

# Of one type: a late reply may still belong to the few most recent calls.
_KEPT_WHEN_ANSWERED = 4
_MOST_WAITING = 1024
_MOST_CALL_IDS = 50_000
_MOST_REPLIES = 4096
_MIDWAY = CaptureEnd(None)
_target_of = attrgetter("target")


class Calls:
    """Follows every call until no reply can belong to it any more."""

    def __init__(self, reporter: Reporter, engines: Engines) -> None:
        self._engines, self._findings = engines, reporter.findings
        self._orphans = reporter.needing["start"]
        self._by_reply_tag: dict[Hashable, deque[ObservedCall]] = {}
        self._by_id: dict[Hashable, list[tuple[ObservedCall, Delivery]]] = {}
        self._waiting_calls = 0
        self._answered_ids: set[Hashable] = set()
        self._latest: ObservedCall | None = None
        self._latest_by_name: ObservedCall | None = None
        self._reply_counts: Counter[int] = Counter()
        self._samples: dict[int, list[ObservedCall]] = {}

    def expects(self, reply: CallAnswered) -> bool:
        if reply.has_id:
            return reply.key in self._by_id
        queue, engines = self._by_reply_tag.get(reply.key, ()), self._engines.so_far()
        return any(each.lacking(engines) > 0 for each in queue)

    def add(
        self, event: Event, sent: CallSent, delivery: Delivery, engine: ObservedEngine
    ) -> ObservedCall:
        has_addressee, call = sent.has_id or is_addressed(event), self._latest
        if not has_addressee or call is None or not self._is_copy(call, sent, delivery):
            is_broadcast = not sent.has_id and (not has_addressee or delivery.target is None)
            call = self._latest = ObservedCall(sent, delivery, is_broadcast)
            if sent.has_id:
                self._start_call(call)
            else:
                self._enqueue(call)
        call.deliveries[delivery] = engine
        if sent.has_id:
            self._by_id.setdefault(sent.key, []).append((call, delivery))
            self._waiting_calls += 1
            if self._waiting_calls > _MOST_CALL_IDS:
                self._forget_oldest_calls()
        return call

    def find(self, event: Event, reply: CallAnswered) -> tuple[ObservedCall, Delivery] | None:
        """Return the call that a reply answers, or report that there is none."""
        if reply.has_id:
            return self._take_call(event, reply.key)
        queue = self._by_reply_tag.get(reply.key)
        call = None if queue is None else self._addressee(queue, event, reply)
        if call is not None and len(call.replies) < _MOST_REPLIES:
            return call, call.delivery_to(event.engine) or call.first
        why = "; this engine has answered every call" if queue else ", which no call asked for"
        self._orphans.about(event, "surplus-reply", f"{event.tag}: a surplus reply{why}")
        return None

    def pair(
        self,
        event: Event,
        reply: CallAnswered,
        call: ObservedCall,
        delivery: Delivery,
        cause: Cause | None,
    ) -> None:
        engine = event.engine
        replies = call.replies
        replies.append(ObservedReply(engine, delivery, reply, cause))
        call.sources.add(event.message.peer if engine is None else engine)
        delivery.is_answered = True
        if not reply.success or reply.state is not None:
            call.is_notable = True
        if call.is_broadcast and len(replies) > self._engines.most_replies:
            self._engines.most_replies = len(replies)
        event.reply_to = delivery.index
        if delivery.elapsed is not None and event.elapsed is not None:
            event.latency = event.elapsed - delivery.elapsed
            event.timings = [(call.sent.name, event.latency)]
        is_over = reply.has_id and len(replies) == len(call.deliveries)
        if is_over and call is not self._latest_by_name:
            call.judge_outcome(self._findings)

    def unsettled(self, most_ids: int | None = None) -> Iterator[ObservedCall]:
        """Yield the calls that have had no verdict, oldest first. Only the latest ids may count."""
        found = {call for queue in self._by_reply_tag.values() for call in queue}
        by_id = islice(reversed(self._by_id.values()), most_ids)
        found.update(call for waiting in by_id for call, _ in waiting)
        found.update(filter(None, [self._latest_by_name]))
        return iter(sorted(found, key=lambda call: call.first.index))

    def retired_broadcasts(self) -> Iterator[ObservedCall]:
        return (call for samples in self._samples.values() for call in samples)

    def engine_count(self, ending: CaptureEnd) -> int:
        """Go by the most replies that a call got, unless that was a lone exception."""
        broadcasts = [each for each in self.unsettled() if each.is_broadcast]
        counts = self._reply_counts + Counter(len(each.replies) for each in broadcasts)
        seen = sorted((count for count in counts if count), reverse=True)
        if len(seen) > 1 and counts[seen[0]] == 1 and counts[seen[1]] > 1:
            kept = [*self.retired_broadcasts(), *broadcasts]
            if len(min(kept, key=lambda each: each.first.index).replies) != seen[0]:
                del seen[0]
        return self._engines.in_the_end(ending, seen[0] if seen else 1)

    def judge_retired(self, findings: Findings, count: int, ending: CaptureEnd) -> None:
        for got, samples in self._samples.items():
            faults = [each.judge_count(findings, count, self._engines, ending) for each in samples]
            if got != count:
                rule = "surplus-reply" if got > count else "missing-replies"
                is_fault = any(faults) if got < count else not ending.is_partial
                findings.count_more(rule, is_fault, self._reply_counts[got] - len(samples))

    def _is_copy(self, latest: ObservedCall, sent: CallSent, delivery: Delivery) -> bool:
        """Return whether a message is the latest call again, for another engine."""
        deliveries = latest.deliveries
        if len(deliveries) >= _MOST_REPLIES or latest.sent.has_id != sent.has_id:
            return False
        if delivery.target is None:
            is_for_another = len(deliveries) < self._engines.so_far()
        else:
            is_for_another = delivery.target not in map(_target_of, deliveries)
        return is_for_another and latest.sent.content == sent.content

    def _start_call(self, call: ObservedCall) -> None:
        previous, self._latest_by_name = self._latest_by_name, call
        if previous is not None:
            previous.sent.content = None
            if len(previous.replies) == len(previous.deliveries):
                previous.judge_outcome(self._findings)

    def _enqueue(self, call: ObservedCall) -> None:
        queue = self._by_reply_tag.get(call.sent.key)
        if queue is None:
            if len(self._by_reply_tag) <= _MOST_WAITING or call.sent.is_known:
                self._by_reply_tag[call.sent.key] = deque([call])
            return
        engines, previous = self._engines.so_far(), queue[-1]
        previous.is_superseded = bool(previous.replies)
        if previous.lacking(engines) > 0 and not self._is_troubled(previous, None):
            waiting = {each.target for each in previous.deliveries if not each.is_answered}
            if previous.is_broadcast or call.first.target in waiting:
                call.follows = previous.first.index
        while len(queue) > _KEPT_WHEN_ANSWERED and (
            queue[0].lacking(engines) <= 0
            or len(queue) >= _MOST_WAITING
            or self._is_troubled(queue[0], None)
        ):
            self._retire(queue.popleft())
        queue.append(call)

    def _addressee(
        self, queue: deque[ObservedCall], event: Event, reply: CallAnswered
    ) -> ObservedCall | None:
        engine = event.engine
        source = event.message.peer if engine is None else engine
        if source is not None:
            waiting = [e for e in queue if source not in e.sources and e.delivery_to(engine)]
        else:
            engines = self._engines.so_far()
            waiting = [each for each in queue if each.lacking(engines) > 0]
            waiting.sort(key=lambda call: call.is_superseded)
            if not waiting:
                current = [call for call in queue if not call.is_superseded]
                return min(current, key=lambda call: len(call.replies))
        if len(waiting) < 2:
            return waiting[0] if waiting else None
        if self._engines.troubles:
            waiting = [each for each in waiting if not self._is_troubled(each, engine)] or waiting
        is_overtaking = not reply.success and states.drains(waiting[0].first.operation)
        return waiting[1] if is_overtaking and len(waiting) > 1 else waiting[0]

    def _is_troubled(self, call: ObservedCall, engine: int | None) -> bool:
        return self._engines.trouble_after(call.first.index, engine) is not None

    def _take_call(self, event: Event, call_id: Hashable) -> tuple[ObservedCall, Delivery] | None:
        waiting = self._by_id.get(call_id)
        if not waiting:
            is_repeat = call_id in self._answered_ids
            why = "has its answer" if is_repeat else "was never sent"
            text = f"{event.tag}: a surplus reply; call id {value_text(call_id)} {why}"
            (self._findings if is_repeat else self._orphans).about(event, "surplus-reply", text)
            return None
        found = waiting[0]
        if len(waiting) > 1:
            # Ids repeat between engines, and a restarted frontend counts from the start again.
            own = [each for each in waiting[:_MOST_WAITING] if each[1].target == event.engine]
            live = (each for each in own if not self._is_troubled(each[0], event.engine))
            found = next(live, (own or waiting)[0])
        waiting.remove(found)
        self._waiting_calls -= 1
        if not waiting:
            del self._by_id[call_id]
        if len(self._answered_ids) >= _MOST_WAITING:
            self._answered_ids.clear()
        self._answered_ids.add(call_id)
        return found

    def _retire(self, call: ObservedCall) -> None:
        if call.is_notable:
            call.judge_outcome(self._findings)
        count = len(call.replies)
        if call.is_broadcast and call.sent.is_known:
            self._reply_counts[count] += 1
            if self._reply_counts[count] <= MOST_OF_A_RULE:
                self._samples.setdefault(count, []).append(call)
        elif count != len(call.deliveries):
            call.judge_count(self._findings, self._engines.so_far(), self._engines, _MIDWAY)

    def _forget_oldest_calls(self) -> None:
        oldest = list(self._by_id)[: len(self._by_id) // 2 + 1]
        for call in dict.fromkeys(each for key in oldest for each, _ in self._by_id.pop(key)):
            call.judge_count(self._findings, 1, self._engines, _MIDWAY)
        self._waiting_calls = sum(map(len, self._by_id.values()))
