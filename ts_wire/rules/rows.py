"""What must hold of one request's rows: how many tokens, when they are sent, and how it ends.

Each row carries the tokens that are new since the last, and `completion_tokens` counts all that
were sent so far. So whoever adds up the rows can tell if one was lost or repeated.
"""

from typing import Any

from ts_wire.messages.generate import SamplingParams, TokenizedGenerateReqInput
from ts_wire.rules.states import Revision
from ts_wire.text import counted

FINISH_REASONS = ("stop", "length", "abort")
UNSTREAMED_INTERVAL = 50


def miscount(received: int, completion_tokens: int) -> str | None:
    """Return what is wrong with a row's count, given the tokens received up to and with that row.

    A count of 0 is an absent one: an engine need not count.
    """
    if completion_tokens in (0, received):
        return None
    sizes = f"{counted(received, 'token')} came, and completion_tokens says {completion_tokens:,}"
    if completion_tokens > received:
        return f"{counted(completion_tokens - received, 'token')} missing: {sizes}"
    return f"{counted(received - completion_tokens, 'token')} repeated: {sizes}"


def budget_of(
    revision: Revision, params: SamplingParams, prompt_tokens: int, max_model_len: int
) -> int:
    """Return the length at which a request ends. It gets `revision.fewest_tokens` even so."""
    room = max_model_len - revision.reserved_positions - prompt_tokens
    return room if params.max_new_tokens is None else min(room, params.max_new_tokens)


def is_stop_token(revision: Revision, params: SamplingParams, token: int, position: int) -> bool:
    """Return whether one of the request's own stop tokens ends it. The first position is 1."""
    return may_stop(revision, params, position) and token in (params.stop_token_ids or ())


def may_stop(revision: Revision, params: SamplingParams, position: int) -> bool:
    is_early = revision.heeds_min_new_tokens and position < params.min_new_tokens
    return not params.ignore_eos and not is_early


def ending(
    revision: Revision, produced: int, budget: int, matched: int | str | None
) -> dict[str, Any] | None:
    """Return the finish detail after a token, or None if the request goes on.

    Args:
        matched: The stop token or stop string that this token has completed, if any.
    """
    is_full = produced >= budget
    if matched is not None and not (is_full and revision.length_wins):
        return {"type": "stop", "matched": matched}
    return {"type": "length", "length": budget} if is_full else None


def is_row_due(request: TokenizedGenerateReqInput, produced: int) -> bool:
    """Return whether a request that goes on sends a row after this many tokens."""
    if not request.stream:
        return produced == 1 or produced % UNSTREAMED_INTERVAL == 0
    return (produced - 1) % (request.sampling_params.stream_interval or 1) == 0
