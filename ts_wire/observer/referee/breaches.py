"""The rules that the referee names, and the record of one that was broken."""

from dataclasses import dataclass
from typing import final

RULES = {
    "lost-tokens": "Every token that `completion_tokens` counts arrives",
    "repeated-tokens": "No token arrives twice",
    "negative-token": "A token id is not negative",
    "wrong-count": "A row's counts are those of the prompt, and of the tokens sent so far",
    "too-many-tokens": "A request gets at most `max_new_tokens`",
    "past-stop-token": "A stop token is a request's last",
    "unknown-finish-reason": "A request ends with `stop`, `length` or `abort`",
    "wrong-finish": "The finish reason is the true one",
    "missing-logprobs": "A request that asks for log probabilities gets them",
    "logprob-mismatch": "Each token has one log probability, under its own id",
    "nan-logprobs": "A log probability is a number",
    "tokens-while-paused": "A paused engine makes no tokens, and a draining one starts no request",
    "tokens-while-asleep": "An engine whose memory is released makes no tokens",
    "output-after-end": "Nothing follows a request's final row",
    "output-after-abort": "A request that the frontend aborts falls silent",
    "unknown-request": "Every row belongs to a request that was sent",
    "early-pause-reply": "A `wait` or `abort` pause, or a release, answers once nothing runs",
    "wrong-reply": "A reply is of the type that was asked for, and agrees with the engine's state",
    "wrong-refusal": "A pause or resume is refused only for one of the rulebook's reasons",
    "duplicate-id": "The frontend does not send the id of a running request again",
}


@final
@dataclass(frozen=True, slots=True)
class Breach:
    """One broken rule.

    Attributes:
        rule: Its stable name, such as `lost-tokens`.
        text: One line, safe to print.
        index: The number of the message that broke it, or that went unanswered.
        evidence: The numbers of other messages that show it.
        rid: The request that it concerns, if any.
        by_frontend: The engine is not to blame.
    """

    rule: str
    text: str
    index: int
    evidence: tuple[int, ...] = ()
    rid: str | None = None
    by_frontend: bool = False

    def __str__(self) -> str:
        return f"{self.text} [{self.rule}]"
