"""The rules that traffic is held against, and the record of one that was broken."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, final


class Rule(NamedTuple):
    """One thing that must hold.

    Attributes:
        needs: What a capture must have for a breach to be certain: only the `row` itself, all
            `messages` since the request, those from the `start`, or also the number of `ranks`.
        is_universal: It holds of any engine, not only of TokenSpeed.
        finding: The inspector's name for it, where that differs. "" if it has no such finding.
    """

    text: str
    needs: Literal["row", "messages", "start", "ranks"] = "messages"
    is_universal: bool = False
    is_fault: bool = True
    finding: str | None = None


RULES = {
    "lost-tokens": Rule("Every token that `completion_tokens` counts arrives"),
    "repeated-tokens": Rule("No token arrives twice"),
    "negative-token": Rule("A token id is not negative", "row", is_universal=True),
    # A wrong count spoils a client's accounts, but no token.
    "wrong-count": Rule(
        "A row's counts are those of the prompt, and of the tokens sent so far", is_fault=False
    ),
    "too-many-tokens": Rule("A request gets at most `max_new_tokens`", is_universal=True),
    "past-stop-token": Rule("A stop token is a request's last"),
    "unknown-finish-reason": Rule("A request ends with `stop`, `length` or `abort`", "row"),
    "wrong-finish": Rule("The finish reason is the true one"),
    "missing-logprobs": Rule("A request that asks for log probabilities gets them"),
    "logprob-mismatch": Rule("Each token has one log probability, under its own id", "row"),
    "nan-logprobs": Rule("A log probability is a number", "row", is_universal=True),
    "tokens-while-paused": Rule(
        "A paused engine makes no tokens, and a draining one starts no request", "ranks"
    ),
    "tokens-while-asleep": Rule("An engine whose memory is released makes no tokens", "ranks"),
    "output-after-end": Rule(
        "Nothing follows a request's final row", is_universal=True, finding="unknown-request"
    ),
    "output-after-abort": Rule("A request that the frontend aborts falls silent", "ranks"),
    "unknown-request": Rule(
        "Every row belongs to a request that was sent", "start", is_universal=True
    ),
    "early-pause-reply": Rule(
        "A `wait` or `abort` pause, or a release, answers once nothing runs", "ranks"
    ),
    "wrong-reply": Rule(
        "A reply is of the type that was asked for, and agrees with the engine's state", "ranks"
    ),
    # The inspector reports every refusal anyway.
    "wrong-refusal": Rule(
        "A pause or resume is refused only for one of the rulebook's reasons", finding=""
    ),
    "duplicate-id": Rule(
        "The frontend does not send the id of a running request again", is_universal=True
    ),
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
