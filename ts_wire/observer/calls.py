"""Pairs control requests with their replies, after the fact.

How it works. A call by name has an id that its reply repeats, so that is a look-up. A tagged reply
names neither its call nor its engine. All that it has is its type and the connection that it came
on, so it goes to the oldest request of that type which its engine has not yet answered. There are
three exceptions.

- A refusal of a pause or release goes to the second oldest, since it overtakes one that drains.
- A request from before its engine died, or from before a gap in the capture, comes last. Its reply
  is probably lost, and must not shift every later pair.
- Where even the connection is unknown, replies are counted off against the number of engines.

On the gateway link each engine is asked separately. Equal requests to different engines, one after
the other, are taken as one operation, so that we can tell when the ranks disagree. On the internal
link one request is answered by every rank, and their number may be sure only at the end. So the
verdict on a broadcast waits until then: meanwhile we count how many got each number of replies, and
keep a few of each to name.
"""

from collections import Counter, deque
from collections.abc import Hashable, Iterator

from ts_wire.observer.engines import Ending, Engines
from ts_wire.observer.events import Entry
from ts_wire.observer.exchanges import ControlExchange, Reply, Send
from ts_wire.observer.findings import MOST_OF_A_RULE, Findings
from ts_wire.observer.meanings import CallAnswered, CallSent
from ts_wire.observer.referee import Cause
from ts_wire.rules import states
from ts_wire.wording import value_text

# Of one type: a late reply may still belong to the few most recent operations.
_KEPT_WHEN_ANSWERED = 4
_MOST_WAITING = 1024
_MOST_CALL_IDS = 50_000
_MOST_REPLIES = 4096
_MIDWAY = Ending(None)


class CallPairing:
    """Follows every operation until no reply can belong to it any more.

    Attributes:
        orphans: Replies without a call, which a capture that is not whole would explain.
    """

    def __init__(self, engines: Engines, findings: Findings) -> None:
        self.orphans = Findings()
        self._engines, self._findings = engines, findings
        self._by_reply_tag: dict[Hashable, deque[ControlExchange]] = {}
        self._by_id: dict[Hashable, list[tuple[ControlExchange, Send]]] = {}
        self._waiting_calls = 0
        self._answered_ids: set[Hashable] = set()
        self._latest: ControlExchange | None = None
        self._latest_call: ControlExchange | None = None
        self._reply_counts: Counter[int] = Counter()
        self._samples: dict[int, list[ControlExchange]] = {}

    def expects(self, answer: CallAnswered) -> bool:
        if answer.has_id:
            return answer.key in self._by_id
        queue, engines = self._by_reply_tag.get(answer.key, ()), self._engines.so_far()
        return any(each.lacking(engines) > 0 for each in queue)

    def ask(self, entry: Entry, question: CallSent, lane: Hashable) -> ControlExchange:
        frames, engine = entry.message.frames, entry.engine
        target = entry.message.peer if engine is None else engine
        send = Send(entry.index, entry.elapsed, target, engine, lane)
        is_addressed = question.has_id or (len(frames) > 1 and len(frames[0]) == 1)
        exchange = self._latest
        if is_addressed and exchange is not None and self._is_copy(exchange, question, send):
            exchange.sends.append(send)
        else:
            is_broadcast = not question.has_id and (not is_addressed or target is None)
            exchange = self._latest = ControlExchange(question, send, is_broadcast)
            if question.has_id:
                self._start_call(exchange)
            else:
                self._enqueue(exchange)
        if question.has_id:
            self._by_id.setdefault(question.key, []).append((exchange, send))
            self._waiting_calls += 1
            if self._waiting_calls > _MOST_CALL_IDS:
                self._forget_oldest_calls()
        return exchange

    def find(self, entry: Entry, answer: CallAnswered) -> tuple[ControlExchange, Send] | None:
        """Return the request that a reply answers, or report that there is none."""
        if answer.has_id:
            return self._take_call(entry, answer.key)
        queue = self._by_reply_tag.get(answer.key)
        exchange = None if queue is None else self._addressee(queue, entry, answer)
        if exchange is not None and len(exchange.replies) < _MOST_REPLIES:
            return exchange, exchange.send_for(entry.engine)
        why = "; this engine has answered every call" if queue else ", which no call asked for"
        self.orphans.about(entry, "surplus-reply", f"{entry.tag}: a surplus reply{why}")
        return None

    def pair(
        self,
        entry: Entry,
        answer: CallAnswered,
        exchange: ControlExchange,
        send: Send,
        cause: Cause | None,
    ) -> None:
        engine = entry.engine
        source = entry.message.peer if engine is None else engine
        refusal = None if answer.success else answer.message
        replies = exchange.replies
        replies.append(Reply(source, engine, refusal, answer.state, answer.refusal_word, cause))
        exchange.sources.add(source)
        send.is_answered = True
        if refusal is not None or answer.state is not None:
            exchange.is_notable = True
        if exchange.is_broadcast and len(replies) > self._engines.most_replies:
            self._engines.most_replies = len(replies)
        entry.reply_to = send.index
        if send.elapsed is not None and entry.elapsed is not None:
            entry.latency = entry.elapsed - send.elapsed
            entry.timings = [(exchange.question.name, entry.latency)]
        is_over = answer.has_id and len(replies) == len(exchange.sends)
        if is_over and exchange is not self._latest_call:
            exchange.judge_outcome(self._findings)

    def unsettled(self) -> Iterator[ControlExchange]:
        """Yield the operations that have had no verdict, oldest first."""
        found = {exchange for queue in self._by_reply_tag.values() for exchange in queue}
        found.update(exchange for waiting in self._by_id.values() for exchange, _ in waiting)
        found.update(filter(None, [self._latest_call]))
        return iter(sorted(found, key=lambda exchange: exchange.sends[0].index))

    def retired_broadcasts(self) -> Iterator[ControlExchange]:
        return (exchange for samples in self._samples.values() for exchange in samples)

    def engine_count(self, ending: Ending) -> int:
        """Go by the most replies that a call got, unless that was a lone exception."""
        broadcasts = [each for each in self.unsettled() if each.is_broadcast]
        counts = self._reply_counts + Counter(len(each.replies) for each in broadcasts)
        seen = sorted((count for count in counts if count), reverse=True)
        if len(seen) > 1 and counts[seen[0]] == 1 and counts[seen[1]] > 1:
            kept = [*self.retired_broadcasts(), *broadcasts]
            if len(min(kept, key=lambda each: each.sends[0].index).replies) != seen[0]:
                del seen[0]
        return self._engines.in_the_end(ending, seen[0] if seen else 1)

    def judge_retired(self, findings: Findings, count: int, ending: Ending) -> None:
        for got, samples in self._samples.items():
            faults = [each.judge_count(findings, count, self._engines, ending) for each in samples]
            if got != count:
                rule = "surplus-reply" if got > count else "missing-replies"
                is_fault = any(faults) if got < count else not ending.is_partial
                findings.count_more(rule, is_fault, self._reply_counts[got] - len(samples))

    def _is_copy(self, latest: ControlExchange, question: CallSent, send: Send) -> bool:
        """Return whether a request is the latest one again, for another engine."""
        sends = latest.sends
        if len(sends) >= _MOST_REPLIES or latest.question.has_id != question.has_id:
            return False
        if send.target is None:
            is_for_another = len(sends) < self._engines.so_far()
        else:
            is_for_another = send.target not in [earlier.target for earlier in sends]
        return is_for_another and latest.question.content == question.content

    def _start_call(self, exchange: ControlExchange) -> None:
        previous, self._latest_call = self._latest_call, exchange
        if previous is not None:
            previous.question.content = None
            if len(previous.replies) == len(previous.sends):
                previous.judge_outcome(self._findings)

    def _enqueue(self, exchange: ControlExchange) -> None:
        queue = self._by_reply_tag.get(exchange.question.key)
        if queue is None:
            if len(self._by_reply_tag) <= _MOST_WAITING or exchange.question.is_known:
                self._by_reply_tag[exchange.question.key] = deque([exchange])
            return
        engines, previous = self._engines.so_far(), queue[-1]
        previous.is_superseded = bool(previous.replies)
        if previous.lacking(engines) > 0 and not self._is_troubled(previous, None):
            exchange.follows = previous.sends[0].index
        while len(queue) > _KEPT_WHEN_ANSWERED and (
            queue[0].lacking(engines) <= 0
            or len(queue) >= _MOST_WAITING
            or self._is_troubled(queue[0], None)
        ):
            self._retire(queue.popleft())
        queue.append(exchange)

    def _addressee(
        self, queue: deque[ControlExchange], entry: Entry, answer: CallAnswered
    ) -> ControlExchange | None:
        engine = entry.engine
        source = entry.message.peer if engine is None else engine
        if source is not None:
            waiting = [e for e in queue if source not in e.sources and e.takes_from(engine)]
        else:
            engines = self._engines.so_far()
            waiting = [each for each in queue if each.lacking(engines) > 0]
            waiting.sort(key=lambda exchange: exchange.is_superseded)
            if not waiting:
                current = [exchange for exchange in queue if not exchange.is_superseded]
                return min(current, key=lambda exchange: len(exchange.replies))
        if len(waiting) < 2:
            return waiting[0] if waiting else None
        if self._engines.troubles:
            waiting = [each for each in waiting if not self._is_troubled(each, engine)] or waiting
        is_overtaking = not answer.success and drains(waiting[0].question)
        return waiting[1] if is_overtaking and len(waiting) > 1 else waiting[0]

    def _is_troubled(self, exchange: ControlExchange, engine: int | None) -> bool:
        return self._engines.trouble_after(exchange.sends[0].index, engine) is not None

    def _take_call(self, entry: Entry, call_id: Hashable) -> tuple[ControlExchange, Send] | None:
        waiting = self._by_id.get(call_id)
        if not waiting:
            is_repeat = call_id in self._answered_ids
            why = "has its answer" if is_repeat else "was never sent"
            text = f"{entry.tag}: a surplus reply; call id {value_text(call_id)} {why}"
            (self._findings if is_repeat else self.orphans).about(entry, "surplus-reply", text)
            return None
        found = waiting[0]
        if len(waiting) > 1:
            # Ids repeat between engines, and a restarted frontend counts from the start again.
            own = [each for each in waiting[:_MOST_WAITING] if each[1].engine == entry.engine]
            live = (each for each in own if not self._is_troubled(each[0], entry.engine))
            found = next(live, (own or waiting)[0])
        waiting.remove(found)
        self._waiting_calls -= 1
        if not waiting:
            del self._by_id[call_id]
        if len(self._answered_ids) >= _MOST_CALL_IDS:
            self._answered_ids.clear()
        self._answered_ids.add(call_id)
        return found

    def _retire(self, exchange: ControlExchange) -> None:
        if exchange.is_notable:
            exchange.judge_outcome(self._findings)
        count = len(exchange.replies)
        if exchange.is_broadcast and exchange.question.is_known:
            self._reply_counts[count] += 1
            if self._reply_counts[count] <= MOST_OF_A_RULE:
                self._samples.setdefault(count, []).append(exchange)
        elif count != len(exchange.sends):
            exchange.judge_count(self._findings, self._engines.so_far(), self._engines, _MIDWAY)

    def _forget_oldest_calls(self) -> None:
        oldest = list(self._by_id)[: len(self._by_id) // 2 + 1]
        for exchange in dict.fromkeys(each for key in oldest for each, _ in self._by_id.pop(key)):
            exchange.judge_count(self._findings, 1, self._engines, _MIDWAY)
        self._waiting_calls = sum(map(len, self._by_id.values()))


def drains(question: CallSent) -> bool:
    """Return whether an operation is answered only once no request runs."""
    operation = question.operation
    is_pause = isinstance(operation, states.Pause) and operation.mode != "keep"
    return is_pause or isinstance(operation, states.Release)
