"""The fault harness's checker, on histories with planted breaches."""

import itertools
import random
from dataclasses import replace

import pytest

from fuzz.faults import checker, history, nemesis
from fuzz.faults.checker import ENDS, EXACT, NO_HARM, OWN_REPLY, TRUE_SWAP
from fuzz.faults.history import Attempt, Deed, Strike, reply_to, token_of

TOKENS = [token_of(1, position) for position in range(4)]
OWN = [reply_to("op-2", rank) for rank in (1, 0)]
OTHER = [reply_to("op-3", rank) for rank in (0, 1)]
SPLIT = [reply_to("op-71", rank) for rank in (0, 1)]
STREAM = Attempt(1, "stream", 1, started=20, ended=21, outcome="done", length=4, tokens=TOKENS)
CALL = Attempt(2, "tagged call", 1, started=20, ended=21, outcome="done", replies=OWN, success=True)
STRAY = Strike("stray", is_harmless=True, started=1)
RESET = Strike("reset", is_harmless=False, started=10)
FAILED = {"outcome": "EngineDeadError"}

SOUND = {
    "whole stream": STREAM,
    "failed stream": replace(STREAM, tokens=TOKENS[:2], **FAILED),
    "aborted stream": replace(STREAM, tokens=[], outcome="aborted"),
    "whole call": CALL,
    "refused call": replace(CALL, serial=71, replies=SPLIT, success=False),
    "failed call": replace(CALL, replies=OWN[:1], **FAILED),
    "doomed call": replace(CALL, is_doomed=True, ended=46, replies=[], **FAILED),
    "timeout before any harm": replace(CALL, ended=5, replies=[], outcome="CallTimeoutError"),
}
PLANTED = {
    "hole": (EXACT, replace(STREAM, tokens=TOKENS[:1] + TOKENS[2:])),
    "lost end": (EXACT, replace(STREAM, tokens=TOKENS[:3])),
    "repeat": (EXACT, replace(STREAM, tokens=TOKENS[:1] + TOKENS[:3])),
    "overrun": (EXACT, replace(STREAM, length=3)),
    "another's tokens": (EXACT, replace(STREAM, serial=9)),
    "hole before a failure": (EXACT, replace(STREAM, tokens=TOKENS[1:], **FAILED)),
    "old replies": (OWN_REPLY, replace(CALL, replies=OTHER)),
    "old reply in an error": (OWN_REPLY, replace(CALL, replies=OTHER[:1], **FAILED)),
    "one rank twice": (OWN_REPLY, replace(CALL, replies=OWN[:1] * 2)),
    "part of the fleet": (OWN_REPLY, replace(CALL, replies=OWN[:1])),
    "hidden refusal": (OWN_REPLY, replace(CALL, serial=71, replies=SPLIT)),
    "hang": (ENDS, replace(CALL, ended=0, outcome="open")),
    "ignored timeout": (ENDS, replace(STREAM, longest_wait=12)),
    "unnoticed death": (ENDS, replace(CALL, is_doomed=True, ended=51, **FAILED)),
    "foreign exception": (ENDS, replace(CALL, outcome="crashed", error="KeyError()")),
    "false alarm": (NO_HARM, replace(STREAM, ended=5, **FAILED)),
}


def rules_broken(attempts, strikes=(STRAY, RESET)):
    return [breach.rule for breach in checker.check(attempts, strikes).breaches]


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_attempt_passes(name):
    assert rules_broken([SOUND[name]]) == []


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_breach_is_found_in_the_written_history(name, tmp_path):
    rule, planted = PLANTED[name]
    lines = map(history.line_of, [*SOUND.values(), planted])
    (tmp_path / "attempts.jsonl").write_text("".join(lines) + '{"serial":')
    assert rules_broken(history.read_attempts(tmp_path)) == [rule]


@pytest.mark.parametrize(
    ("strikes", "rules"),
    [
        ([replace(STRAY, overheard=1), RESET], [NO_HARM]),
        ([replace(STRAY, recovery="restart"), RESET], [NO_HARM]),
        ([STRAY, replace(RESET, recovery="restart")], []),
        ([STRAY, replace(RESET, recovery="never")], [ENDS]),
    ],
)
def test_what_a_fault_led_to_is_judged(strikes, rules):
    assert rules_broken([], strikes) == rules


@pytest.mark.parametrize(
    ("statuses", "second_rank", "rules"),
    [
        ([], {"first": 7, "second": 7, "resume": 7}, []),
        ([], {"first": 7, "second": 8, "resume": 8}, [TRUE_SWAP]),
        ([], {"first": 7, "second": 7, "resume": 8}, [TRUE_SWAP]),
        ([(0, "new"), (1, "partial")], {"first": 7}, []),
        ([(0, "unknown"), (1, "new")], {"first": 7}, [TRUE_SWAP]),
        ([(None, "new"), (None, "new")], {"first": 7}, [TRUE_SWAP]),
        ([(None, "new"), (None, "old")], {"first": 7}, [TRUE_SWAP]),
    ],
)
def test_a_swap_is_held_against_what_each_process_did(statuses, second_rank, rules):
    outcome = "SwapError" if statuses else "done"
    swap = Attempt(5, "swap", 1, started=20, ended=21, outcome=outcome, statuses=statuses)
    deeds = [Deed("op-5", step, 0, 6) for step in ("first", "second", "resume")]
    deeds += [Deed("op-5", step, 1, pid) for step, pid in second_rank.items()]
    assert [each.rule for each in checker.check([swap], [RESET], deeds).breaches] == rules


def test_a_breach_names_the_attempt_and_the_fault_before_it():
    [breach] = checker.check([PLANTED["lost end"][1]], [STRAY, RESET]).breaches
    assert str(breach) == (
        f"{EXACT}: stream op-1 gave 3 of 4 tokens, and is done (after fault 2, reset)"
    )


def test_a_seed_fixes_a_plan_that_has_every_fault_and_starts_harmlessly():
    def planned(seed):
        return list(itertools.islice(nemesis.plan(nemesis.FAULTS, random.Random(seed)), 100))

    assert planned(1) == planned(1) != planned(2)
    assert set(planned(1)) == set(nemesis.FAULTS)
    first = planned(1)[: len(nemesis.HARMLESS)]
    assert {nemesis.FAULTS[name] for name in first} == set(nemesis.HARMLESS)
