"""What a message can mean, whichever engine's it is. A dialect translates into these.

The observer and the timeline's lines know nothing else. Jobs, rows and operations are given as
ts_wire's own classes, since the rulebook is written in those.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ts_wire.messages.control_families import ControlRequest
from ts_wire.messages.generate import TokenizedGenerateReqInput
from ts_wire.messages.outputs import BatchTokenIDOutSlim
from ts_wire.text import quoted


@dataclass(slots=True)
class Jobs:
    """Requests to generate.

    Attributes:
        is_translated: They are another engine's, so that most of TokenSpeed's rules do not apply.
        is_open_ended: Each is a piece of a stream: its id may come again, and rows after an end.
        owes_output: False if the engine may send nothing for them.
    """

    requests: Sequence[TokenizedGenerateReqInput]
    is_translated: bool = False
    is_open_ended: bool = False
    owes_output: bool = True


@dataclass(slots=True)
class Cancellation:
    """The frontend aborts these requests, or all of them if `rids` is None."""

    rids: Sequence[str] | None


@dataclass(slots=True)
class Rows:
    """New tokens. `batch` has at least the columns `rids`, `output_ids` and `finished_reasons`.

    Attributes:
        weight_version: What the engine itself says that the tokens came from.
        is_echo: A detokeniser's output, which repeats a scheduler's.
    """

    batch: Any
    is_translated: bool = False
    weight_version: str | None = None
    is_echo: bool = False


@dataclass(slots=True)
class CallSent:
    """A call.

    Attributes:
        key: What its answers carry: the call's id if `has_id`, and otherwise their tag.
        content: What is equal in the copies that several engines get.
        operation: The same as one of the rulebook's, if there is one.
        is_known: We know that it has an answer. A newer peer's may have none.
        read_reply: Amends each reply, where what its `result` means depends on the call.
        seconds: How long it may keep the engine silent, where `operation` does not say.
        waits_for_requests: False if `operation` drains, but this call waits for no request.
        discards_weights: It is a release after which the weights must be loaded again.
        clears_cache: It empties the prefix cache, though `operation` does not say so.
    """

    name: str
    key: Hashable
    has_id: bool
    content: object
    operation: ControlRequest[Any] | None
    is_known: bool = True
    is_translated: bool = False
    read_reply: "Callable[[CallAnswered], None] | None" = None
    seconds: float | None = None
    waits_for_requests: bool = True
    discards_weights: bool = False
    clears_cache: bool = False


@dataclass(slots=True)
class CallAnswered:
    """One engine's reply to a call. `key` and `has_id` are as in its `CallSent`.

    Attributes:
        state: A query's yes or no, on which all ranks should agree.
        refusal_word: How this engine speaks of an operation that it did not carry out.
        result: What the call returned, for `read_reply`.
        weight_version: The label that the engine says its weights have.
        is_awake: What the engine says after a wake: whether all its memory is back.
    """

    key: Hashable
    has_id: bool
    success: bool
    message: str
    state: bool | None = None
    refusal_word: str = "refused"
    is_translated: bool = False
    result: object = None
    weight_version: str | None = None
    is_awake: bool | None = None


@dataclass(slots=True)
class LoadReport:
    """How many requests an engine says that it has. `rank` is None if the message names none.

    Attributes:
        is_periodic: It comes at fixed intervals, whether or not the engine gets on.
        pages: How much of the cache its requests use.
    """

    rank: int | None
    running: int
    waiting: int
    is_periodic: bool = False
    pages: object = None


@dataclass(slots=True)
class FleetReport:
    """What a coordinator last heard of each engine's load. It goes on if an engine stops."""

    reports: list[LoadReport]


@dataclass(slots=True)
class Greeting:
    """An engine's step in the handshake: its first, or the last, which says that it is ready."""

    is_ready: bool = False


@dataclass(slots=True)
class Invitation:
    """The frontend's step in the handshake: where engines are to connect."""

    inputs: list[str]
    outputs: list[str]


@dataclass(slots=True)
class Registration:
    """An engine has started. `identity` tells engines apart where the capture does not."""

    identity: Hashable


class Exit:
    """An engine says that it has died."""


@dataclass(slots=True)
class CacheEvents:
    """A batch of KV events. Each rank numbers its own."""

    names: list[str]
    rank: int | None


Meaning: TypeAlias = (
    Jobs
    | Cancellation
    | Rows
    | CallSent
    | CallAnswered
    | LoadReport
    | FleetReport
    | Greeting
    | Invitation
    | Registration
    | Exit
    | CacheEvents
)


def plain_batch(
    rids: list[str], tokens: list[list[int]], reasons: list[str], **columns: Any
) -> BatchTokenIDOutSlim:
    """Return a batch for an engine that does not count tokens. Zero is an absent count."""
    counts = dict.fromkeys(("prompt_tokens", "completion_tokens", "cached_tokens"), [0] * len(rids))
    none: list[Any] = [[]] * len(rids)
    logprobs = {"output_token_logprobs_val": none, "output_token_logprobs_idx": none}
    given: dict[str, Any] = counts | logprobs | columns
    return BatchTokenIDOutSlim(rids=rids, output_ids=tokens, finished_reasons=reasons, **given)


def rids_of(meaning: Meaning | None) -> list[str]:
    match meaning:
        case Jobs(requests):
            return [each.rid for each in requests if isinstance(each.rid, str)]
        case Cancellation(rids):
            return list(rids or ())
        case Rows(batch):
            return list(batch.rids or ())
    return []


def tokens_of(meaning: Meaning | None) -> list[tuple[str, Sequence[int]]]:
    """Return each request's id with the prompt or the new tokens that a message holds."""
    match meaning:
        case Jobs(requests):
            return [(str(each.rid), each.input_ids or ()) for each in requests]
        case Rows(batch):
            return list(zip(batch.rids or (), batch.output_ids or (), strict=False))
    return []


def reason_name(reason: object) -> str:
    """Return the word for either link's finish reason, or "" while the request runs."""
    word = reason.get("type") if isinstance(reason, dict) else reason
    return "" if not reason else word if isinstance(word, str) and word else quoted(word)
