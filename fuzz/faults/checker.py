"""Holds a history to the rules."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from fuzz.faults.history import BUCKETS, RANKS, Attempt, Deed, Strike, label_of, reply_to, token_of

EXACT = "each stream is exact or failed"
OWN_REPLY = "each reply belongs to its call"
TRUE_SWAP = "each swap says what is true"
ENDS = "everything ends"
# Without this rule, a client that fails everything at the first doubt would keep the others.
NO_HARM = "a harmless fault fails nothing else"

# How long after its timeout a wait may return, on a machine that is busy with other work.
GRACE_SECONDS = 10.0
# How soon an operation has to fail when its engines are dead or their hosts have vanished.
DOOMED_SECONDS = 30.0
# The workload brings these on itself: its timeouts are short, it reuses request ids, and the
# engines refuse some labels.
_OWN_DOING = {"refused", "done", "abandoned", "interrupted", "CallTimeoutError", "InvalidJobError"}


@dataclass(frozen=True)
class Breach:
    """A broken rule, with the last fault that began before it showed."""

    rule: str
    what: str
    after: str

    def __str__(self) -> str:
        return f"{self.rule}: {self.what} (after {self.after})"


@dataclass
class Verdict:
    breaches: list[Breach] = field(default_factory=list)
    outcomes: Counter[tuple[str, str]] = field(default_factory=Counter)
    tokens: int = 0


def check(
    attempts: Iterable[Attempt], strikes: Sequence[Strike], deeds: Iterable[Deed] = ()
) -> Verdict:
    """Return every breach, and how many attempts of each kind ended in each way."""

    def fault_before(time: float) -> str:
        names = [f"fault {n}, {s.name}" for n, s in enumerate(strikes, 1) if s.started <= time]
        return names[-1] if names else "no fault"

    verdict = Verdict()
    by_swap = defaultdict(list)
    for deed in deeds:
        by_swap[deed.label].append(deed)
    first_harm = min((each.started for each in strikes if not each.is_harmless), default=math.inf)
    for attempt in attempts:
        verdict.outcomes[attempt.kind, attempt.outcome] += 1
        verdict.tokens += len(attempt.tokens)
        for rule, what in _judge(attempt, first_harm, by_swap.get(label_of(attempt.serial), [])):
            name = f"{attempt.kind} {label_of(attempt.serial)}"
            after = fault_before(attempt.ended or attempt.started)
            verdict.breaches.append(Breach(rule, f"{name} {what}", after))
    for strike in strikes:
        for rule, what in _judge_strike(strike, first_harm):
            verdict.breaches.append(Breach(rule, what, fault_before(strike.started)))
    return verdict


def _judge(attempt: Attempt, first_harm: float, deeds: list[Deed]) -> Iterator[tuple[str, str]]:
    if attempt.kind == "swap":
        yield from _judge_swap(attempt, deeds)
    else:
        yield from _judge_tokens(attempt) if attempt.kind == "stream" else _judge_replies(attempt)
    took = attempt.ended - attempt.started
    if attempt.outcome == "open":
        yield ENDS, "never ended"
    elif attempt.outcome == "crashed":
        yield ENDS, f"raised {attempt.error}, which is no WireError"
    elif attempt.longest_wait > attempt.timeout + GRACE_SECONDS:
        yield ENDS, f"waited {attempt.longest_wait:.0f} s with a timeout of {attempt.timeout:g} s"
    elif attempt.is_doomed and took > DOOMED_SECONDS:
        yield ENDS, f"waited {took:.0f} s for engines that were gone"
    elif attempt.ended < first_harm and attempt.outcome not in _OWN_DOING:
        yield NO_HARM, f"ended as {attempt.outcome}: {attempt.error}"


def _judge_tokens(stream: Attempt) -> Iterator[tuple[str, str]]:
    """A stream that fails may be short, but what it gave before must be right too."""
    for position, token in enumerate(stream.tokens):
        if token != token_of(stream.serial, position):
            yield EXACT, f"gave a wrong token at position {position}, and is {stream.outcome}"
            return
    count = len(stream.tokens)
    if count > stream.length or (count < stream.length and stream.outcome == "done"):
        yield EXACT, f"gave {count} of {stream.length} tokens, and is {stream.outcome}"


def _judge_replies(call: Attempt) -> Iterator[tuple[str, str]]:
    own = Counter(reply_to(label_of(call.serial), rank) for rank in range(RANKS))
    got = Counter((success, message) for success, message in call.replies)
    if foreign := got - own:
        yield OWN_REPLY, f"was given {[message for _, message in foreign]}"
    elif call.outcome == "done" and got != own:
        yield OWN_REPLY, f"ended with {len(call.replies)} of {RANKS} replies"
    elif call.outcome == "done" and call.success != all(success for success, _ in own):
        yield OWN_REPLY, f"has success={call.success}, against its replies"


def _judge_swap(swap: Attempt, deeds: list[Deed]) -> Iterator[tuple[str, str]]:
    def ranks_that_did(*steps: str) -> set[int]:
        """One process must have done all of the steps."""
        doers = [{(each.rank, each.pid) for each in deeds if each.what == step} for step in steps]
        return {rank for rank, _ in set.intersection(*doers)}

    if swap.outcome == "done" and len(ranks_that_did(*BUCKETS, "resume")) < RANKS:
        yield TRUE_SWAP, "succeeded, but a rank did not load every bucket and resume"
    fitting = {
        "new": ranks_that_did(*BUCKETS),
        "partial": ranks_that_did(BUCKETS[0]),
        "old": set(range(RANKS)) - {each.rank for each in deeds},
    }
    for weights, ranks in fitting.items():
        claimed = [engine for engine, said in swap.statuses if said == weights]
        if len(claimed) > len(ranks) or not {*claimed} <= {*ranks, None}:
            yield TRUE_SWAP, f"says that {claimed} hold {weights} weights, but {sorted(ranks)} do"


def _judge_strike(strike: Strike, first_harm: float) -> Iterator[tuple[str, str]]:
    if strike.recovery == "never":
        yield ENDS, "the client never served all its callers again, even with new engines"
    elif strike.recovery == "restart" and strike.started < first_harm:
        yield NO_HARM, "the engines had to be restarted"
    if strike.overheard:
        yield NO_HARM, f"a stray connection was sent {strike.overheard} requests"
