"""Any order of timeouts, cancellations, late, lost and broken replies, and deaths.

Every reply repeats its request's label and names its rank, which the session cannot read. So a
crossed reply shows.
"""

import itertools
import math

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import ts_wire as w
from fuzz.link_targets import Port
from tests.transport.support import REGISTRATION, job, load
from ts_wire.client.session import submissions
from ts_wire.client.session.base import SETTLING_SECONDS
from ts_wire.client.session.gateway import GatewaySession
from ts_wire.client.session.internal import InternalSession
from ts_wire.client.session.pending import Stream
from ts_wire.protocol import errors
from ts_wire.protocol.handshake import declared
from ts_wire.protocol.rows import full_batch, slim_batch
from ts_wire.rules.states import EngineState, answer_to_query

# Shrinking such a history takes minutes.
SETTINGS = settings(max_examples=40, stateful_step_count=40, phases=[Phase.generate])
OPERATIONS = [load, lambda label: w.DestroyWeightsUpdateGroupReqInput(group_name=label)]
SLOW = tuple(type(operation("")) for operation in OPERATIONS)
QUERIES = (w.IsSchedulerPausedReqInput, w.IsSleepingReqInput, w.GetInternalStateReq)
picks = st.integers(0, 7)


class Fleet(RuleBasedStateMachine, Port):
    is_gateway = False

    @initialize(size=st.integers(1, 3))
    def start(self, size):
        self.session = (GatewaySession if self.is_gateway else InternalSession)(self, size, 1000)
        self.ranks, self.now = range(size), 0.0
        self.inboxes = {}
        self.labels = {}
        self.connections, self.descriptors = {}, itertools.count()
        # For each connection that has outlived its engine, the outputs that are still on their way.
        self.last_words = {}
        self.may_be_owed = False
        self.revive()

    def send(self, engine, frames):
        request = w.decode_request(frames) if self.is_gateway else w.Message.decode_frames(frames)
        is_broadcast = isinstance(request, w.ControlRequest) and not self.is_gateway
        for rank in self.ranks if is_broadcast else [engine]:
            inbox = self.inboxes.get(rank, [])
            # A fence may repeat a query that could still be answered, and allows for that.
            if isinstance(request, SLOW):
                assert type(request) not in map(type, inbox), "two of a type are in flight"
            if not isinstance(request, (w.Abort, w.AbortReq)):
                inbox.append(request)

    def submit(self, build):
        label = str(len(self.labels))
        item = build(label)
        self.labels[item] = label
        self.session.submit(item, self.now)
        self.session.advance(self.now)
        return item

    def output(self, rank, request):
        if isinstance(request, w.TokenizedGenerateReqInput):
            row = w.OutputRow(request.rid, [int(request.rid)], "stop", 0, 0, 0, [], [])
            return (slim_batch if self.is_gateway else full_batch)([row])
        if isinstance(request, w.ControlCall):
            message = f"{request.method} {rank}"
            return w.ControlReplySlim(call_id=request.call_id, success=True, message=message)
        if answer := answer_to_query(EngineState(), request):
            return answer
        if isinstance(request, w.GetInternalStateReq):
            return w.GetInternalStateReqOutput(internal_state={})
        label = getattr(request, "weight_version", None) or request.group_name
        return request.reply_type()(success=True, message=f"{label} {rank}")

    def call(self, operation, timeout):
        self.submit(lambda label: submissions.tagged_call(self.session, operation(label), timeout))

    @rule(
        operation=st.sampled_from(OPERATIONS),
        timeouts=st.lists(st.sampled_from([1, 50]), min_size=1, max_size=3),
        answered=st.lists(picks, max_size=2),
    )
    def call_in_a_burst(self, operation, timeouts, answered):
        for timeout in timeouts:
            self.call(operation, timeout)
        for pick in answered:
            self.answer_one(pick, "whole")

    @precondition(lambda self: self.is_gateway)
    @rule(timeout=st.sampled_from([1, 50]))
    def call_by_name(self, timeout):
        self.submit(lambda label: submissions.named_call(self.session, label, [], timeout, None))

    @rule()
    def generate(self):
        self.submit(lambda label: submissions.stream(self.session, job(rid=label), 5))

    @rule(pick=picks)
    def cancel(self, pick):
        pending = [item for item in self.labels if not item.is_done]
        if pending:
            assert self.session.cancel(pending[pick % len(pending)])
            self.session.advance(self.now)

    @rule(pick=picks, fate=st.sampled_from(["whole"] * 4 + ["broken", "lost"]))
    def answer_one(self, pick, fate):
        waiting = [(rank, each) for rank, inbox in self.inboxes.items() for each in inbox]
        if waiting:
            rank, request = waiting[pick % len(waiting)]
            self.answer(rank, request, fate)

    def answer(self, rank, request, fate="whole"):
        """As in the real scheduler, a query overtakes slow operations, and one of them follows."""
        inbox = self.inboxes[rank]
        inbox.remove(request)
        slow = [each for each in inbox if isinstance(each, SLOW)]
        payload = self.output(rank, request).encode()
        self.may_be_owed |= fate == "lost"
        if fate != "lost":
            frames = [payload if fate == "whole" else payload[:-1]]
            self.session.on_output(frames, self.now, self.connections[rank])
            self.session.advance(self.now)
        if isinstance(request, QUERIES) and slow:
            self.answer(rank, slow[0])

    def answer_everything(self):
        while any(self.inboxes.values()):
            self.answer_all_so_far()

    @rule()
    def answer_all_so_far(self):
        for rank, inbox in [(rank, list(inbox)) for rank, inbox in self.inboxes.items()]:
            for request in inbox:
                if request in self.inboxes[rank]:
                    self.answer(rank, request)

    @rule(seconds=st.sampled_from([0.01, 0.2, 2]))
    def let_time_pass(self, seconds):
        """Only the session's own alarm wakes it, as in the driver."""
        end = self.now + seconds
        while self.session.wake_at <= end:
            self.now = max(self.now, self.session.wake_at)
            self.session.advance(self.now)
        self.now = end

    @precondition(lambda self: self.inboxes)
    @rule(pick=picks, everyone=st.booleans(), announce=st.booleans(), linger=st.booleans())
    def kill(self, pick, everyone, announce, linger):
        alive = list(self.inboxes)
        doomed = alive if everyone else [alive[pick % len(alive)]]
        self.may_be_owed |= len(doomed) < len(self.ranks)
        at_stake = [
            item
            for item in self.labels
            if not item.is_done and set(doomed) >= set(item.sent_to) != set()
        ]
        for rank in doomed:
            inbox, connection = self.inboxes.pop(rank), self.connections[rank]
            if self.is_gateway:
                if announce:
                    self.session.on_output([b"ENGINE_CORE_DEAD"], self.now, connection)
                self.session.on_disconnect(rank, self.now)
            # On the internal link, it takes the input's end to tell of such a death.
            if linger and (self.is_gateway or len(doomed) == len(self.ranks)):
                slow = [each for each in inbox if isinstance(each, SLOW)]
                self.last_words[connection] = [self.output(rank, each) for each in slow]
            else:
                self.close_output(connection)
        if not self.is_gateway and not self.inboxes:
            self.session.on_disconnect("input", self.now)
        self.session.advance(self.now)
        if pick % 2:
            self.let_time_pass(SETTLING_SECONDS)
            assert all(item.is_done for item in at_stake)

    def close_output(self, connection):
        if self.is_gateway:
            self.session.on_output_lost(connection, self.now)
        else:
            self.session.on_disconnect("output", self.now, connection)

    @precondition(lambda self: self.last_words)
    @rule()
    def hear_last_words(self):
        while self.last_words:
            connection, replies = self.last_words.popitem()
            for reply in replies:
                self.session.on_output([reply.encode()], self.now, connection)
            self.close_output(connection)
            self.session.advance(self.now)

    @precondition(lambda self: not self.is_gateway and len(self.inboxes) == len(self.ranks))
    @precondition(lambda self: not self.last_words)
    @rule()
    def cut_and_heal(self):
        """The engine keeps what it has read, and answers it on its new connections."""
        self.session.on_disconnect("input", self.now)
        for rank in self.ranks:
            self.close_output(self.connections[rank])
        self.let_time_pass(1)
        for side in "input", *["output" for _ in self.ranks]:
            self.session.on_connect(side)
        self.session.advance(self.now)

    @rule()
    def revive(self):
        if not self.is_gateway and not self.inboxes:
            self.session.on_connect("input")
        for rank in self.ranks:
            if rank not in self.inboxes:
                self.inboxes[rank], self.connections[rank] = [], next(self.descriptors)
                if self.is_gateway:
                    self.session.on_output_opened()
                    self.session.on_registration(rank, declared(REGISTRATION), self.now)
                else:
                    self.session.on_connect("output")
        self.session.advance(self.now)

    @precondition(lambda self: not any(self.inboxes.values()) and not self.last_words)
    @rule()
    def reset(self):
        self.session.reset(None)
        self.session.advance(self.now)

    @invariant()
    def no_reply_is_crossed(self):
        for item, label in self.labels.items():
            said = sorted(reply.message for reply in item.replies)
            expected = [f"{label} {rank}" for rank in self.ranks]
            assert len(set(said)) == len(said) and set(said) <= set(expected)
            if isinstance(item, Stream):
                rows = filter(None, [*item.rows, item.gathered])
                assert {token for row in rows for token in row.output_ids} <= {int(label)}
            elif item.is_done and item.error is None:
                assert said == expected

    @invariant()
    def no_call_is_stuck(self):
        for item in self.labels:
            assert item.is_done or self.now < item.deadline < math.inf
            assert item.error is None or isinstance(item.error, errors.CallError)

    @invariant()
    def a_type_is_shut_exactly_while_replies_can_come(self):
        is_calm = len(self.inboxes) == len(self.ranks) and self.session.settle_at == math.inf
        at_engines = [request for inbox in self.inboxes.values() for request in inbox]
        is_fencing = any(isinstance(request, QUERIES) for request in at_engines)
        for cls in SLOW:
            coming = sum(isinstance(request, cls) for request in at_engines)
            if coming:
                assert self.session.lanes[cls.reply_type().tag()].owed >= coming
            elif is_calm and not (self.may_be_owed or is_fencing or self.last_words):
                assert all(item.is_done for item in self.labels if item.name == cls.tag())

    def teardown(self):
        """Once the engines are back and have caught up, every operation works again."""
        if not hasattr(self, "session"):
            return
        self.hear_last_words()
        self.revive()
        self.let_time_pass(100)
        self.answer_everything()
        if self.may_be_owed:
            self.reset()
        for operation in OPERATIONS:
            self.call(operation, 1)
            self.answer_everything()
            last = list(self.labels)[-1]
            assert last.is_done and last.error is None
        self.no_reply_is_crossed()


class GatewayFleet(Fleet):
    is_gateway = True


@pytest.mark.parametrize("machine", [Fleet, GatewayFleet], ids=["internal", "gateway"])
def test_no_crossed_reply_and_no_stuck_call(machine):
    run_state_machine_as_test(machine, settings=SETTINGS)


def test_a_timeout_names_the_operation_the_addresses_and_the_count():
    fleet = Fleet()
    fleet.start(2)
    fleet.call(load, 1)
    fleet.answer_one(0, "whole")
    fleet.let_time_pass(2)
    [call] = fleet.labels
    text = "UpdateWeightFromDiskReqInput timed out after 1 s: 1 of 2 replies (nowhere)"
    assert str(call.error) == text
