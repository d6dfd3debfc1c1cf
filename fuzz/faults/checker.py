"""Holds a history to the rules."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from fuzz.faults.history import RANKS, Attempt, Strike, label_of, reply_to, token_of

EXACT = "each stream is exact or failed"
OWN_REPLY = "each reply belongs to its call"
ENDS = "everything ends"
# Without this rule, a client that fails everything at the first doubt would keep the other three.
NO_HARM = "a harmless fault fails nothing else"

# How long after its timeout a wait may return, on a machine that is busy with other work.
GRACE_SECONDS = 10.0
# How soon an operation has to fail when its engines are dead or their hosts have vanished.
DOOMED_SECONDS = 30.0
# The workload brings these on itself: its timeouts are short, and it reuses request ids.
_OWN_DOING = {"done", "abandoned", "interrupted", "CallTimeoutError", "InvalidJobError"}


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


def check(attempts: Iterable[Attempt], strikes: Sequence[Strike]) -> Verdict:
    """Return every breach, and how many attempts of each kind ended in each way."""

    def fault_before(time: float) -> str:
        names = [f"fault {n}, {s.name}" for n, s in enumerate(strikes, 1) if s.started <= time]
        return names[-1] if names else "no fault"

    verdict = Verdict()
    first_harm = min((each.started for each in strikes if not each.is_harmless), default=math.inf)
    for attempt in attempts:
        verdict.outcomes[attempt.kind, attempt.outcome] += 1
        verdict.tokens += len(attempt.tokens)
        for rule, what in _judge(attempt, first_harm):
            name = f"{attempt.kind} {label_of(attempt.serial)}"
            after = fault_before(attempt.ended or attempt.started)
            verdict.breaches.append(Breach(rule, f"{name} {what}", after))
    for strike in strikes:
        for rule, what in _judge_strike(strike, first_harm):
            verdict.breaches.append(Breach(rule, what, fault_before(strike.started)))
    return verdict


def _judge(attempt: Attempt, first_harm: float) -> Iterator[tuple[str, str]]:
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


def _judge_strike(strike: Strike, first_harm: float) -> Iterator[tuple[str, str]]:
    if strike.recovery == "never":
        yield ENDS, "the client never served all its callers again, even with new engines"
    elif strike.recovery == "restart" and strike.started < first_harm:
        yield NO_HARM, "the engines had to be restarted"
    if strike.overheard:
        yield NO_HARM, f"a stray connection was sent {strike.overheard} requests"
