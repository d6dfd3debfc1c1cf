"""The simulator at release 0.1.1 against the real scheduler, on generated sequences.

Each action goes to both. The simulator can be asked when it has come to rest, so it goes first, and
then the real one is given time to produce as many events. Queries after that flush out any surplus.
A job is either short, and ends before the next action unless it is held, or endless.

For a long run: TS_WIRE_EXAMPLES=500 TS_WIRE_SEED=2 pytest -s tests/peers/test_rulebook.py
"""

import contextlib
import itertools
import os
from collections import Counter, deque

import hypothesis
import pytest
import torch
import zmq
from hypothesis import stateful
from hypothesis import strategies as st

import ts_wire as w
from tests.peers import engines
from tests.transport.support import Bare
from ts_wire.protocol.rows import rows_of
from ts_wire.rules import requests
from ts_wire.testing import SimulatedEngine

EXAMPLES = int(os.environ.get("TS_WIRE_EXAMPLES", 12))
SEED = int(os.environ.get("TS_WIRE_SEED", 1))
PAGE = 16
# An endless job is aborted before the context is full, which it would be at different times.
OLD_AGE = 2500
QUERY = w.IsSchedulerPausedReqInput()
numbers = itertools.count()


class Frontend(Bare):
    """Sends what it is given, and turns the outputs into events that do not depend on timing."""

    def __init__(self, ranks, input="tcp://127.0.0.1:*", output="tcp://127.0.0.1:*"):
        super().__init__()
        self.ranks, self.events, self.rows, self.answers = ranks, [], {}, []
        self.input, self.output = self.socket(zmq.PUSH), self.socket(zmq.PULL)
        self.input.bind(input)
        self.output.bind(output)

    def send(self, message):
        self.input.send(message.encode())

    def read(self):
        output = w.Message.decode_frames(self.output.recv_multipart())
        if isinstance(output, w.IsSchedulerPausedReqOutput):
            self.answers.append(output.is_paused)
        elif isinstance(output, w.ControlOutput):
            is_sleeping = getattr(output, "is_sleeping", None)
            self.events.append((output.tag(), output.outcome().success, is_sleeping))
        elif isinstance(output, w.BatchTokenIDOut):
            for row in rows_of(output):
                self.take(row)

    def take(self, row):
        rows = self.rows.setdefault(row.rid, [])
        rows.append(row)
        if row.rid.startswith("endless"):
            before = rows[-2].completion_tokens if len(rows) > 1 else 0
            if row.completion_tokens != before + len(row.output_ids):
                self.events.append((row.rid, "miscounted"))
            if row.finished_reason or len(rows) == 1:
                self.events.append((row.rid, row.finished_reason))
        elif row.finished_reason:
            sizes = tuple(len(each.output_ids) for each in rows)
            counts = tuple(each.completion_tokens for each in rows)
            scored = tuple(len(each.output_token_logprobs_val) for each in rows)
            prompt = row.prompt_tokens if row.output_ids else None
            self.events.append((row.rid, row.finished_reason, prompt, sizes, counts, scored))
            del self.rows[row.rid]

    def ask(self):
        """Return each rank's `is_paused`, once it has read all that was sent before."""
        self.send(QUERY)
        while len(self.answers) < self.ranks:
            self.read()
        answers, self.answers = sorted(self.answers), []
        return answers

    def taken(self):
        # The real one answers a flush or a load a round or two after it has read it.
        paused = [self.ask() for _ in range(4)][-1]
        events, self.events = self.events, []
        return Counter(events), paused


class Difference(BaseException):
    """Hypothesis would replay a failure, but by then the two engines are out of step."""


class Pair:
    def __init__(self, real, simulated, simulator):
        self.real, self.simulated, self.simulator = real, simulated, simulator
        self.ranks, self.actions, self.token, self.seen = real.ranks, 0, 100, Counter()
        self.history, self.has_differed = deque(maxlen=40), False

    def do(self, message):
        """Send it to both, check that the same follows, and return the events."""
        self.actions += 1
        self.simulated.send(message)
        self.simulated.ask()
        assert self.simulator.wait_until(self.is_at_rest)
        expected = self.simulated.taken()
        self.real.send(message)
        try:
            self.real.ask()
            while len(self.real.events) < expected[0].total() and not self.is_overdue():
                self.real.read()
            found = self.real.taken()
        except zmq.Again:
            found = "silence after", self.real.events
        self.history.append(f"{message!r:.150} -> {found}")
        if found != expected:
            self.has_differed = True
            raise Difference("\n".join([*self.history, f"but the simulator: {expected}"]))
        self.seen.update(event[:2] for event in expected[0] if event[0].endswith("Output"))
        return expected[0]

    def is_at_rest(self):
        for scheduler in self.simulator._process_of[0]._schedulers:
            for rid, each in scheduler.running.items():
                has_begun = len(each.tokens) > each.prompt_tokens
                if scheduler.has_work and not (rid.startswith("endless") and has_begun):
                    return False
        return True

    def age(self, rid):
        return max(len(each.rows.get(rid, ())) for each in (self.real, self.simulated))

    def is_overdue(self):
        return any(len(rows) > OLD_AGE + 1000 for rows in self.real.rows.values())


@pytest.fixture(scope="module", params=[1, 2])
def pair(request):
    ranks = request.param
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(engines.tokenspeed("schedulers", ranks=ranks))
        real = stack.enter_context(contextlib.closing(Frontend(ranks, **engine.addresses())))
        engine.expect("READY")
        simulated = stack.enter_context(contextlib.closing(Frontend(ranks)))
        simulator = SimulatedEngine.internal(
            input=simulated.input.last_endpoint.decode(),
            output=simulated.output.last_endpoint.decode(),
            ranks=ranks,
            max_model_len=engines.MAX_MODEL_LEN,
            step_seconds=0.002,
            revision="release-0.1.1",
        )
        yield Pair(real, simulated, stack.enter_context(simulator))
        assert engine.process.poll() is None, "".join(engine.log[-30:])


def job(rid, prompt, *, sampling, **options):
    # Prompts differ, so that no job is served from another's cache.
    ids = [200 + next(numbers) % 40_000] * prompt
    params = requests.normalised(w.SamplingParams(**sampling), rid)
    return w.TokenizedGenerateReqInput(rid=rid, input_ids=ids, sampling_params=params, **options)


regions = st.none() | st.lists(st.sampled_from(["weights", "kv_cache", "nccl"]), max_size=2)
versions = st.none() | st.sampled_from(["1", "2"])
group = w.InitWeightsUpdateGroupReqInput(
    master_address="127.0.0.1", master_port=1, rank_offset=1, world_size=2
)
others = st.sampled_from(
    [
        w.FlushCacheReqInput(),
        w.IsSleepingReqInput(),
        w.ProfileReq(type=w.ProfileReqType.STOP_PROFILE),
        w.GetInternalStateReq(),
        w.SetInternalStateReq(server_args={}),
        w.DestroyWeightsUpdateGroupReqInput(group_name="other"),
        w.UpdateWeightFromDiskReqInput(model_path="/nowhere"),
        w.UpdateWeightsFromTensorReqInput(
            serialized_named_tensors=[], load_format=None, flush_cache=False
        ),
    ]
)


def machine_for(pair):
    ranks = st.integers(0, pair.ranks - 1)

    class Machine(stateful.RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.endless, self.rids = [], []

        def new_rid(self, kind):
            self.rids.append(f"{kind}-{next(numbers)}")
            return self.rids[-1]

        @stateful.rule(
            size=st.tuples(st.integers(1, 40), st.sampled_from([0, 1, 2, 3, 7, 51]))
            | st.tuples(st.integers(4090, 4094), st.sampled_from([None, 2, 100])),
            stops=st.booleans(),
            ignore_eos=st.booleans(),
            min_new_tokens=st.integers(0, 2),
            interval=st.none() | st.integers(1, 3),
            options=st.fixed_dictionaries(
                {
                    "stream": st.booleans(),
                    "return_logprob": st.booleans(),
                    "data_parallel_rank": st.none() | ranks,
                }
            ),
        )
        def short_job(self, size, stops, ignore_eos, min_new_tokens, interval, options):
            prompt, most = size
            every_token = [*range(16), *range(pair.token, pair.token + 100)]
            sampling = {
                "max_new_tokens": most,
                "min_new_tokens": min(min_new_tokens, 2 if most is None else most),
                "stop_token_ids": every_token if stops else None,
                "ignore_eos": ignore_eos,
                "stream_interval": interval,
            }
            pair.do(job(self.new_rid("short"), prompt, sampling=sampling, **options))

        @stateful.initialize(busy=st.lists(ranks, max_size=2))
        def begin(self, busy):
            self.new_rid("unknown")
            for rank in busy:
                self.endless_job(rank)

        @stateful.rule(rank=ranks)
        def endless_job(self, rank):
            # More would not fit the real one's cache.
            if len(self.endless) == 2:
                self.end(self.endless[0])
            self.endless.append(rid := self.new_rid("endless"))
            pair.do(job(rid, PAGE + 4, sampling={}, stream=True, data_parallel_rank=rank))

        @stateful.rule(
            flaw=st.sampled_from(
                [{"validation_error": "no"}, {"session_params": w.SessionParams(id="s")}]
            )
        )
        def refused_job(self, flaw):
            pair.do(job(self.new_rid("short"), 3, sampling={}, **flaw))

        @stateful.rule()
        def job_after_its_abort(self):
            pair.do(w.AbortReq(rid=(rid := self.new_rid("short"))))
            pair.do(job(rid, 3, sampling={"max_new_tokens": 3}))

        @stateful.rule(pick=st.integers(0, 3))
        def abort(self, pick):
            candidates = [*self.endless, *reversed(self.rids)]
            self.end(candidates[pick % len(candidates)])

        @stateful.rule(mode=st.sampled_from(["wait", "abort", "keep"]))
        def pause(self, mode):
            pair.do(w.PauseSchedulerReqInput(mode=mode))

        @stateful.rule()
        def resume(self):
            pair.do(w.ResumeSchedulerReqInput())

        @stateful.rule(tags=regions)
        def release(self, tags):
            pair.do(w.ReleaseMemoryOccupationReqInput(tags=tags))

        @stateful.rule(tags=regions)
        def wake(self, tags):
            pair.do(w.ResumeMemoryOccupationReqInput(tags=tags))

        @stateful.rule()
        def flush(self):
            pair.do(w.FlushCacheReqInput())

        @stateful.rule(is_broadcast=st.booleans(), flush=st.booleans(), version=versions)
        def load(self, is_broadcast, flush, version):
            common = {"flush_cache": flush, "weight_version": version}
            request = w.UpdateWeightsFromMooncakeReqInput(version=1, **common)
            if is_broadcast:
                # The stand-in device would load without a group, which no real one does.
                pair.do(group)
                tensors = {"names": ["w"], "dtype_names": ["bfloat16"], "shapes": [[2]]}
                request = w.UpdateWeightsFromDistributedReqInput(**tensors, **common)
            pair.token += any(event[1] is True for event in pair.do(request))

        @stateful.rule(request=others)
        def other(self, request):
            pair.do(request)

        @stateful.invariant()
        def no_job_grows_old(self):
            for rid in [rid for rid in self.endless if pair.age(rid) > OLD_AGE]:
                self.end(rid)

        def end(self, rid):
            self.endless = [each for each in self.endless if each != rid]
            pair.do(w.AbortReq(rid=rid))

        def teardown(self):
            if pair.has_differed:
                return
            for rid in self.endless:
                self.end(rid)
            pair.do(w.ResumeMemoryOccupationReqInput())
            pair.do(w.ResumeSchedulerReqInput())
            pair.real.rows.clear()
            pair.simulated.rows.clear()

    return Machine


def test_the_simulator_does_what_the_scheduler_does(pair):
    settings = hypothesis.settings(
        max_examples=EXAMPLES,
        stateful_step_count=30,
        deadline=None,
        database=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    machine = hypothesis.seed(SEED)(machine_for(pair))
    stateful.run_state_machine_as_test(machine, settings=settings)
    print(f"{pair.ranks} ranks: {pair.actions:,} actions", *sorted(pair.seen.items()), sep="\n")


def test_whatever_follows_the_abort_of_a_frozen_request(pair):
    """The state machine seldom gets here, so each operation is tried, and then a probe."""
    pauses = [w.PauseSchedulerReqInput(mode=mode) for mode in ("wait", "abort", "keep")]
    endings = [w.ResumeMemoryOccupationReqInput(), w.ResumeSchedulerReqInput()]
    operations = [*pauses, *endings, w.ReleaseMemoryOccupationReqInput(), w.FlushCacheReqInput()]
    for sequel in itertools.product(operations, [pauses[1], w.FlushCacheReqInput()]):
        rid = f"endless-{next(numbers)}"
        pair.do(job(rid, PAGE + 4, sampling={}, stream=True, data_parallel_rank=0))
        for message in pauses[-1], w.AbortReq(rid=rid), *sequel, *endings:
            pair.do(message)


def test_a_profile_starts_and_stops_once(pair, tmp_path):
    for kind in w.ProfileReqType:
        request = w.ProfileReq(type=kind, activities=["CPU"], output_dir=str(tmp_path))
        assert [event[1] for _ in range(2) for event in pair.do(request)] == [True, False]


@pytest.mark.parametrize("prompt", [1, PAGE - 1, PAGE])
def test_a_full_page_pins_the_cache(pair, prompt):
    """How far a request gets before a pause depends on timing, so only the real one is asked."""
    real, rid = pair.real, f"endless-{next(numbers)}"
    real.send(job(rid, prompt, sampling={}, stream=True, data_parallel_rank=0))
    while rid not in real.rows:
        real.read()
    real.send(w.PauseSchedulerReqInput(mode="keep"))
    real.taken()
    real.send(w.FlushCacheReqInput())
    (flushed,) = {event[1] for event in real.taken()[0]}
    size = prompt + len(real.rows[rid])
    for message in w.AbortReq(rid=rid), w.ResumeSchedulerReqInput():
        real.send(message)
        real.taken()
    # A page that decoding has filled counts three steps later.
    assert flushed == (prompt < PAGE and size < PAGE + 3)


def test_every_dtype_of_torch_may_be_loaded():
    names = [name for name in dir(torch) if isinstance(getattr(torch, name), torch.dtype)]
    assert requests.objection_to_weights(names, names, [[1]] * len(names)) is None
    assert set(names) == requests.TORCH_DTYPES
