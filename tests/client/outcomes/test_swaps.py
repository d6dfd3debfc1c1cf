"""Swaps, aborts and jobs on all three links, with a fault at any step, against the truth.

For a long run, with a fresh seed: python -m tests.client.outcomes.test_swaps HISTORIES
"""

import itertools
import sys
import types
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import ts_wire as w
from tests.client.outcomes.engines import PARAMETERS, stamp_of, written_by
from tests.client.outcomes.links import TIMEOUT, HttpLink, ZmqLink
from ts_wire.transport import CallError, SwapError

LINKS = ["internal", "gateway", "http"]
FAULTS = ["refuse", "freeze", "delay", "catch_up", "kill", "replace", "revive", "regroup"]
FAULTS += ["interrupt", "restart_frontend", "abort_all", "submit_job", "leave_a_load_behind"]
ENDINGS = Counter()

plans = st.fixed_dictionaries(
    {
        "count": st.integers(1, 3),
        "source": st.sampled_from(["broadcast", "broadcast", "disk"]),
        "labels": st.sampled_from(["last", "each", "same", "none"]),
        "given_as": st.sampled_from(["list", "generator"]),
        "pause": st.sampled_from(["wait", "abort"]),
        "raises": st.sampled_from([None] * 6 + ["broadcast", "generator"]),
    }
)
# Each waits for so many of the swap's calls and then so many turns, and has a kind and a target.
strikes = st.lists(
    st.tuples(*[st.sampled_from(range(most)) for most in (4, 8, 24, 3)]), min_size=1, max_size=5
)
REPAIR = {"count": 3, "source": "broadcast", "labels": "each", "given_as": "generator"}
REPAIR |= {"pause": "wait", "raises": None}


class Interrupt(BaseException):
    pass


def loads_of(number, count, source, labels, **_):
    for index in range(count):
        has_label = labels in ("each", "same") or (labels == "last" and index == count - 1)
        label = f"{number}.{index if labels == 'each' else 0}" if has_label else None
        if source == "disk":
            yield w.UpdateWeightFromDiskReqInput(
                model_path=f"{number}/{index}", weight_version=label
            )
            continue
        names = list(PARAMETERS[index::count])
        yield w.UpdateWeightsFromDistributedReqInput(
            names=names,
            dtype_names=["int8"] * len(names),
            shapes=[[number, index]] * len(names),
            weight_version=label,
        )


class Turns:
    """The swap's way to wait: it gives the turn back to the machine."""

    is_busy = False

    def __init__(self):
        self.calls = 0
        self._slept = itertools.count(1)

    @types.coroutine
    def result(self, handle):
        self.calls += 1
        try:
            while not handle.done():
                yield
        except BaseException:
            handle.cancel()
            raise
        return handle.wait()

    @types.coroutine
    def sleep(self, seconds):
        if next(self._slept) % 10 == 0:
            yield


class World(RuleBasedStateMachine):
    link_name = ""
    link = None

    @initialize(
        size=st.integers(1, 3),
        reports=st.booleans(),
        faults=st.permutations(FAULTS),
        variety=st.integers(2, 8),
    )
    def start(self, size, reports, faults, variety):
        """A history has only some kinds of fault, so that those often meet."""
        self.faults = faults[:variety]
        self.now, self.reports, self.broadcasts = 0.0, reports, set()
        if self.link_name == "http":
            self.link = HttpLink(self, size)
        else:
            self.link = ZmqLink(self, size, is_gateway=self.link_name == "gateway")
        self.swap, self.number, self.ending = None, 0, None
        # Whether a resume that the client cannot account for may be on its way.
        self.has_stray_calls = False
        self._actors = itertools.cycle(
            [self._run_swap, self.link.turn, *range(size), self.link.turn]
        )
        self._idle_turns = 0

    @rule(plan=plans, strikes=strikes, heals=st.booleans(), finishes=st.booleans())
    def swap_under_faults(self, plan, strikes, heals, finishes):
        if heals:
            self._heal()
        self.plan = plan
        for calls, turns, kind, pick in strikes:
            if calls:
                self._run_for(calls)
            for _ in range(turns):
                self._turn()
            self._strike(self.faults[kind % len(self.faults)], pick)
        while finishes and self.swap is not None:
            self._turn()

    @rule()
    def repair(self):
        """Once the engines are there and have caught up, the next swap succeeds."""
        self._heal()
        # An abort that is still under way must not get in the swap's way.
        self.link.abort_all()
        for _ in range(self.number * 3 % 8):
            self._turn()
        self._begin(REPAIR)
        while self.swap is not None:
            self._turn()
        assert not isinstance(self.ending, SwapError), self.ending
        assert all(rank.weights == self.wanted and not rank.is_paused for rank in self.link.ranks)
        if self.link_name != "http" or (self.reports and not self.link.client.reset()):
            assert not self.ending.unverified
        labelled = ENDINGS["rows with a version"]
        self.link.submit_job(2)
        while self.link.streams:
            self._turn()
        assert self.link_name == "http" or ENDINGS["rows with a version"] == labelled + 2

    def teardown(self):
        if self.link is not None:
            try:
                if sys.exc_info()[0] is None:
                    self.repair()
            finally:
                self.link.close()

    # What the engines ask.

    def may_broadcast(self, stamp):
        return self.swap is not None and stamp[0] == self.number

    def on_loading(self, rank, stamp):
        if self.may_broadcast(stamp) and rank in self.first_ranks and not self.has_stray_calls:
            assert rank.is_paused and not rank.jobs, "the swap's pause did not hold"

    # The moves.

    def _heal(self):
        for fault, index in itertools.product(["catch_up", "revive"], range(self.link.size)):
            self._strike(fault, index)
        self._idle_turns = 0
        while self.swap is not None or self._idle_turns < 30:
            self._turn()
        for rank in self.link.ranks:
            rank.refuses = 0
            rank.join_group()
        self.has_stray_calls = False

    def _begin(self, plan):
        self.number += 1
        loads = list(loads_of(self.number, **plan))
        self.wanted = {name: stamp for load in loads for name, stamp in written_by(load).items()}
        self.first_ranks = list(self.link.ranks)

        def generated():
            for index, load in enumerate(loads):
                if index and plan["raises"] == "generator":
                    raise OSError("the gather failed")
                yield load

        async def send(load, handle):
            if plan["raises"] == "broadcast":
                raise OSError("the group broke")
            self.broadcasts.add(stamp_of(load))

        self.waits = Turns()
        given = loads if plan["given_as"] == "list" else generated()
        self.swap = self.link.client._swap(given, send, plan["pause"], TIMEOUT, self.waits)
        self._run_swap()

    def _run_for(self, calls):
        """Let the swap, or else a new one, go on until it waits for so many more calls."""
        if self.swap is None:
            self._begin(self.plan)
            calls -= 1
        calls += self.waits.calls
        while self.swap is not None and self.waits.calls < calls:
            self._turn()

    def _turn(self):
        actor = next(self._actors)
        if isinstance(actor, int):
            has_moved = self.link.ranks[actor] and self.link.ranks[actor].run_round()
        else:
            has_moved = actor()
        self._idle_turns = 0 if has_moved else self._idle_turns + 1
        self.now += 0.3 if self._idle_turns > 12 else 0.01
        self._check_rows()

    def _run_swap(self):
        try:
            if self.swap is not None:
                self.swap.send(None)
            return False
        except StopIteration as end:
            self.ending = end.value
            self._check_success(end.value)
        except SwapError as error:
            self.ending = error
            self._check_statuses(error)
        self.swap = None
        return True

    def _strike(self, fault, pick):
        index = pick % self.link.size
        link, rank = self.link, self.link.ranks[index]
        if fault in ("freeze", "delay", "interrupt", "restart_frontend"):
            self.has_stray_calls |= self.link_name == "http" or fault == "restart_frontend"
        if fault in ("interrupt", "restart_frontend") and self.swap is not None:
            with pytest.raises(Interrupt):
                self.swap.throw(Interrupt)
            self.swap = None
            ENDINGS["interrupted"] += 1
        match fault:
            case "refuse" if rank:
                rank.refuses = 1 + pick
            case "freeze" if rank:
                rank.is_frozen = True
            case "regroup" if rank and self.swap is None:
                rank.join_group()
            case "delay":
                link.delayed.add(index)
            case "catch_up":
                link.delayed.discard(index)
                if rank:
                    rank.is_frozen = False
            case "kill" | "revive":
                getattr(link, fault)(index)
            case "replace":
                link.kill(index)
                link.revive(index)
            case "restart_frontend" | "abort_all":
                getattr(link, fault)()
            case "submit_job":
                link.submit_job(3 + 4 * pick)
            case "leave_a_load_behind" if self.swap is None:
                self._leave_a_load_behind(index, pick)

    def _leave_a_load_behind(self, index, pick):
        """A swap ends while its load is on the way. That arrives during the next swap."""
        is_http = self.link_name == "http"
        self._begin({**self.plan, "source": "disk", "labels": "none"})
        self._run_for(2 if is_http else 1)
        self._strike("delay" if is_http else "freeze", index)
        for _ in range(8):
            self._turn()
        self._strike("interrupt" if is_http else "restart_frontend", index)
        self._run_for(2 + pick if is_http else 1)
        self._strike("catch_up", index)

    # The checks.

    def _check_success(self, result):
        ENDINGS["unverified" if result.unverified else "verified"] += 1
        assert result.success and len(result.replies) == self.link.size
        assert result.unverified in result.message
        if not result.unverified:
            for name in set(result.engines) if self.link_name != "internal" else [None]:
                for views in self.link.views_of(name):
                    assert any(weights == self.wanted for _, weights, _ in views)

    def _check_statuses(self, error):
        ENDINGS[f"failed at {error.step}"] += 1
        assert error.__cause__ is None or isinstance(error.__cause__, CallError | OSError)
        if self.link_name != "gateway":
            assert len(error.fleet) == self.link.size
        assert len(error.fleet) >= sum(map(bool, self.first_ranks)) or error.step == "pause"
        for name in {each.engine for each in error.fleet}:
            statuses = [each for each in error.fleet if each.engine == name]
            assert any(
                all(map(self._is_true, statuses, order))
                for order in itertools.permutations(self.link.views_of(name))
            ), error

    def _is_true(self, status, views):
        if status.is_paused and not any(is_paused for _, _, is_paused in views):
            return False
        if not views:
            return status.weights in ("unknown", "old")
        for rank, weights, _ in views:
            is_touched = any(number == self.number for number, _ in weights.values())
            holds = {
                "unknown": True,
                "old": not is_touched,
                "new": weights == self.wanted,
                "partial": is_touched and weights != self.wanted,
                "refused": self.number in rank.refused,
            }
            if holds[status.weights]:
                return True
        return False

    def _check_rows(self):
        for stream in self.link.streams:
            assert stream.error is None or isinstance(stream.error, CallError)
            while stream.rows:
                row = stream.rows.popleft()
                if (version := row.weight_version) is not None:
                    ENDINGS["rows with a version"] += 1
                    assert all(token == int(version.split(".")[0]) for token in row.output_ids)
        self.link.streams[:] = [each for each in self.link.streams if not each.is_done]


def machine_for(link):
    return type(f"World_{link}", (World,), {"link_name": link})


def run(link, **options):
    # Shrinking such a history takes minutes.
    limits = settings(
        phases=[Phase.generate],
        report_multiple_bugs=False,
        stateful_step_count=8,
        deadline=None,
        database=None,
        **options,
    )
    run_state_machine_as_test(machine_for(link), settings=limits)


@pytest.mark.parametrize("link", LINKS)
def test_a_swap_says_only_what_is_true_and_the_next_repairs_the_fleet(link):
    run(link, max_examples=20)


@pytest.mark.parametrize("raises", [None, "broadcast"])
@pytest.mark.parametrize("refused", [1, 2], ids=["the old load", "the new load"])
def test_a_former_frontends_reply_is_not_taken_for_the_swaps_own(raises, refused):
    """Few random histories get here."""
    world = machine_for("internal")()
    world.start(1, False, ["leave_a_load_behind", "refuse"], 2)
    plan = {**REPAIR, "count": 1, "raises": raises, "source": raises or "disk"}
    world.swap_under_faults(plan, [(0, 0, 0, 0), (0, 0, 1, refused)], False, True)
    assert [each.weights for each in world.ending.fleet] == ["unknown"]
    world.repair()


def test_a_resume_that_lands_after_the_pause_that_was_to_undo_it():
    world = machine_for("http")()
    world.start(2, False, ["delay", "catch_up"], 2)
    world.swap_under_faults({**REPAIR, "count": 1}, [(4, 0, 0, 0), (2, 4, 1, 0)], False, True)
    assert world.ending.step == "resume"
    assert sorted(each.is_paused for each in world.ending.fleet) == [False, True]
    world.teardown()


if __name__ == "__main__":
    for name in sys.argv[2:] or LINKS:
        ENDINGS.clear()
        run(name, max_examples=int(sys.argv[1]), suppress_health_check=list(HealthCheck))
        print(name, dict(ENDINGS.most_common()))
