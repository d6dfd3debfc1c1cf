"""Pairs control requests and calls with their replies."""

from collections import Counter, deque
from collections.abc import Hashable

from ts_wire.capture.conversation.entry import Entry
from ts_wire.capture.conversation.operations import Operation, Reply, Send
from ts_wire.capture.dialects import fields
from ts_wire.capture.display import summaries
from ts_wire.capture.display.wording import value_text
from ts_wire.capture.findings import MOST_OF_A_RULE, Findings

# Of one type: a late reply may still belong to the few most recent operations.
_KEPT_WHEN_ANSWERED = 4
_MOST_WAITING = 1024
_MOST_CALL_IDS = 50_000
_MOST_REPLIES = 4096
# These wait for a drain, and a second one is refused at once.
_DEFERRED = ("PauseSchedulerReqOutput", "ReleaseMemoryOccupationReqOutput")


class Calls:
    """Follows every operation until no reply can belong to it any more.

    Attributes:
        peers: The engines seen so far, with their addresses.
        registered: The number of engines that the handshake shows.
        orphans: Replies without a call, which a capture that is not whole would explain.
    """

    def __init__(self, engines: int | None) -> None:
        self.peers: dict[int, str | None] = {}
        self.registered = 0
        self.orphans = Findings()
        self._given = engines
        self._findings = Findings()
        self._by_reply_tag: dict[str, deque[Operation]] = {}
        self._by_id: dict[Hashable, list[tuple[Operation, Send]]] = {}
        self._waiting_calls = 0
        self._answered_ids: dict[Hashable, None] = {}
        self._latest: Operation | None = None
        self._latest_call: Operation | None = None
        self._most_replies = 1
        # Broadcasts can be judged only once the number of engines is certain.
        self._reply_counts: Counter[int] = Counter()
        self._samples: dict[int, list[Operation]] = {}

    def request(self, reply_tag: str, is_known: bool, entry: Entry) -> None:
        frames = entry.message.frames
        send, is_addressed = _send_of(entry), len(frames) > 1 and len(frames[0]) == 1
        content = hash(frames[is_addressed])
        if self._joins_latest(content, send, is_addressed):
            return
        queue = self._by_reply_tag.get(reply_tag)
        if queue is None:
            if not is_known and len(self._by_reply_tag) > _MOST_WAITING:
                return
            queue = self._by_reply_tag[reply_tag] = deque()
        is_broadcast = not is_addressed or send.target is None
        operation = self._latest = Operation(entry.tag, content, is_broadcast, [send], is_known)
        engines = self._engines_so_far()
        if queue:
            previous = queue[-1]
            previous.is_superseded = bool(previous.replies)
            if previous.lacking(engines) > 0:
                operation.follows = previous.sends[0].index
        while len(queue) > _KEPT_WHEN_ANSWERED and (
            queue[0].lacking(engines) <= 0 or len(queue) >= _MOST_WAITING
        ):
            self._retire(queue.popleft())
        queue.append(operation)

    def reply(self, entry: Entry) -> None:
        reply = _reply_of(entry)
        if entry.engine is not None and len(self.peers) < _MOST_REPLIES:
            self.peers[entry.engine] = entry.message.peer
        queue = self._by_reply_tag.get(entry.tag)
        if queue is None:
            text = f"{entry.tag}: a surplus reply, which no call asked for"
            self.orphans.fault("surplus-reply", text, entry.index)
            return
        operation = self._addressee(queue, reply, entry.tag)
        if operation is None or len(operation.replies) >= _MOST_REPLIES:
            text = f"{entry.tag}: a surplus reply; this engine has answered every call"
            self._findings.fault("surplus-reply", text, entry.index)
            return
        send = operation.sends[0]
        if operation.is_broadcast:
            self._most_replies = max(self._most_replies, len(operation.replies) + 1)
        else:
            for each in operation.sends:
                send = each if each.target == reply.source else send
        self._pair(entry, operation, send, reply)

    def call(self, entry: Entry) -> None:
        call, send = entry.value, _send_of(entry)
        content = getattr(call, "method", None), getattr(call, "args", None)
        if not self._joins_latest(content, send, True):
            previous = self._latest_call
            if previous is not None and len(previous.replies) == len(previous.sends):
                previous.judge_outcome(self._findings)
            if previous is not None:
                previous.content = None
            name = summaries.call_name(call)
            self._latest = self._latest_call = Operation(name, content, False, [send])
        assert self._latest_call is not None
        self._by_id.setdefault(_call_id(entry), []).append((self._latest_call, send))
        self._waiting_calls += 1
        if self._waiting_calls > _MOST_CALL_IDS:
            self._forget_oldest_calls()

    def call_reply(self, entry: Entry) -> None:
        call_id = _call_id(entry)
        waiting = self._by_id.get(call_id)
        if not waiting:
            text = f"{entry.tag}: a surplus reply; call id {value_text(call_id)}"
            if call_id in self._answered_ids:
                self._findings.fault("surplus-reply", f"{text} has its answer", entry.index)
            else:
                self.orphans.fault("surplus-reply", f"{text} was never sent", entry.index)
            return
        engines = [send.engine for _, send in waiting[:_MOST_WAITING]]
        operation, send = waiting.pop(engines.index(entry.engine) if entry.engine in engines else 0)
        self._waiting_calls -= 1
        if not waiting:
            del self._by_id[call_id]
        if len(self._answered_ids) >= _MOST_CALL_IDS:
            self._answered_ids.clear()
        self._answered_ids[call_id] = None
        self._pair(entry, operation, send, _reply_of(entry))
        if operation is not self._latest_call and len(operation.replies) == len(operation.sends):
            operation.judge_outcome(self._findings)

    def conclude(self, findings: Findings, connections: int) -> None:
        """Add what is wrong if the capture ends here."""
        findings.absorb(self._findings)
        unsettled = [operation for queue in self._by_reply_tag.values() for operation in queue]
        unsettled.sort(key=lambda operation: operation.sends[0].index)
        counts = self._reply_counts + Counter(len(o.replies) for o in unsettled if o.is_broadcast)
        engines = self._given or self.registered or max(connections, self._learned(counts))
        peers = dict.fromkeys(range(connections)) | self.peers
        for count, samples in self._samples.items():
            for operation in samples:
                operation.judge_count(findings, engines, peers)
            if count != engines:
                rule = "surplus-reply" if count > engines else "missing-replies"
                findings.count_more(rule, True, self._reply_counts[count] - len(samples))
        calls = [operation for waiting in self._by_id.values() for operation, _ in waiting]
        for operation in dict.fromkeys([*unsettled, *calls, *filter(None, [self._latest_call])]):
            operation.judge_outcome(findings)
            operation.judge_count(findings, engines, peers)

    def _learned(self, counts: Counter[int]) -> int:
        """The most replies that a call got, unless that was a lone exception to earlier calls."""
        seen = sorted((count for count in counts if count), reverse=True)
        if len(seen) > 1 and counts[seen[0]] == 1 and counts[seen[1]] > 1:
            kept = [*self._samples.values(), *self._by_reply_tag.values()]
            broadcasts = [each for group in kept for each in group if each.is_broadcast]
            first = min(broadcasts, key=lambda operation: operation.sends[0].index)
            if len(first.replies) != seen[0]:
                del seen[0]
        return max(1, len(self.peers), *seen[:1])

    def _engines_so_far(self) -> int:
        return self._given or self.registered or max(self._most_replies, len(self.peers))

    def _joins_latest(self, content: object, send: Send, is_addressed: bool) -> bool:
        """Take a request as one more copy of the last: for another engine, or a further hop."""
        latest = self._latest
        if latest is None or latest.content != content or len(latest.sends) >= _MOST_REPLIES:
            return False
        if send.target is None:
            is_copy = is_addressed and len(latest.sends) < self._engines_so_far()
        else:
            is_copy = send.target != latest.sends[0].target and all(
                send.target != earlier.target for earlier in latest.sends
            )
        if is_copy:
            latest.sends.append(send)
        return is_copy

    def _addressee(self, queue: deque[Operation], reply: Reply, tag: str) -> Operation | None:
        """Replies name no call, so go by their order."""
        if reply.source is not None:
            source = reply.source
            waiting = [each for each in queue if source not in each.sources and each.takes(reply)]
        else:
            engines = self._engines_so_far()
            waiting = [each for each in queue if each.lacking(engines) > 0]
            waiting.sort(key=lambda operation: operation.is_superseded)
            if not waiting:
                current = [operation for operation in queue if not operation.is_superseded]
                return min(current, key=lambda operation: len(operation.replies))
        overtakes = reply.refusal is not None and tag in _DEFERRED and len(waiting) > 1
        return waiting[overtakes] if waiting else None

    def _pair(self, entry: Entry, operation: Operation, send: Send, reply: Reply) -> None:
        operation.replies.append(reply)
        operation.sources.add(reply.source)
        if reply.refusal is not None or reply.answer is not None:
            operation.is_notable = True
        entry.reply_to = send.index
        if send.time is not None and entry.message.time is not None:
            entry.latency = entry.message.time - send.time
            entry.timings = [(operation.name, entry.latency)]

    def _retire(self, operation: Operation) -> None:
        operation.judge_outcome(self._findings)
        count = len(operation.replies)
        if not operation.is_broadcast or not operation.is_known:
            operation.judge_count(self._findings, self._engines_so_far(), self.peers)
            return
        self._reply_counts[count] += 1
        if self._reply_counts[count] <= MOST_OF_A_RULE:
            self._samples.setdefault(count, []).append(operation)

    def _forget_oldest_calls(self) -> None:
        oldest = list(self._by_id)[: len(self._by_id) // 2 + 1]
        for operation in dict.fromkeys(o for key in oldest for o, _ in self._by_id.pop(key)):
            operation.judge_count(self._findings, 1, self.peers)
        self._waiting_calls = sum(map(len, self._by_id.values()))


def _send_of(entry: Entry) -> Send:
    engine, message = entry.engine, entry.message
    return Send(entry.index, message.time, message.peer if engine is None else engine, engine)


def _reply_of(entry: Entry) -> Reply:
    engine, value = entry.engine, entry.value
    source = entry.message.peer if engine is None else engine
    if getattr(value, "success", None) is True:
        return Reply(source, engine, None, None)
    answer = getattr(value, "is_paused", getattr(value, "is_sleeping", None))
    return Reply(source, engine, fields.refusal_in(value), answer)


def _call_id(entry: Entry) -> Hashable:
    call_id = getattr(entry.value, "call_id", None)
    return call_id if isinstance(call_id, (int, str)) else None
