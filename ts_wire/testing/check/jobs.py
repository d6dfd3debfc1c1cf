"""Jobs that suit any model, and what became of one."""

import zlib
from dataclasses import dataclass, field
from typing import Any

from ts_wire.messages.generate import SamplingParams, TokenizedGenerateReqInput
from ts_wire.messages.outputs import OutputRow
from ts_wire.rules.requests import normalised
from ts_wire.text import quoted

PROMPT_TOKENS = 6
# Every vocabulary has these, and they lie past the usual ids for the start and end of a text.
_TOKENS = (4, 5, 6, 7)
# A request that has passed its limit by this much is not waited for any longer.
_HOPELESS_OVERRUN = 4


def prompt_of(name: str, length: int = PROMPT_TOKENS) -> list[int]:
    """Return a prompt that depends on the name, so that two seldom share a cached prefix."""
    return [
        _TOKENS[zlib.adler32(b"%d" % zlib.crc32(name.encode(), at)) % 4] for at in range(length)
    ]


def plain_job(rid: str, tokens: int, **sampling: Any) -> TokenizedGenerateReqInput:
    """Return a greedy, streaming job for exactly this many tokens."""
    given: dict[str, Any] = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
    params = normalised(SamplingParams(**given | sampling), rid)
    return TokenizedGenerateReqInput(
        rid=rid, input_ids=prompt_of(rid), sampling_params=params, stream=True
    )


@dataclass(slots=True, eq=False)
class Job:
    """A job that was sent, and its rows by the numbers of their messages.

    Attributes:
        is_owed: The engine must end it. That is not so once it is aborted, or if it is malformed.
        times: When it was sent, and when each row came.
    """

    index: int
    engine: int | None
    request: TokenizedGenerateReqInput
    times: list[float]
    is_owed: bool = True
    is_aborted: bool = False
    rows: dict[int, OutputRow] = field(default_factory=dict)
    tokens: list[int] = field(default_factory=list)
    final_row: OutputRow | None = None
    ended_at: int | None = None

    @property
    def rid(self) -> str:
        return str(self.request.rid)

    @property
    def reason(self) -> str:
        return "" if self.final_row is None else self.final_row.finished_reason

    @property
    def explanation(self) -> str:
        """What the engine said about the end, to follow a sentence."""
        detail = self.final_row.finish_reason_detail if self.final_row else None
        message = (detail or {}).get("message")
        return f" ({quoted(message)})" if message else ""

    @property
    def is_over(self) -> bool:
        most = self.request.sampling_params.max_new_tokens
        # Twice the limit, since an engine that repeats every token does still come to an end.
        is_runaway = most is not None and len(self.tokens) > 2 * max(most, 0) + _HOPELESS_OVERRUN
        return self.ended_at is not None or self.is_aborted or is_runaway

    def outlasts(self, index: int) -> bool:
        """Return whether it had not ended when that message came."""
        return self.ended_at is None or self.ended_at > index

    def add(self, index: int, row: OutputRow, time: float) -> None:
        self.rows[index] = row
        self.tokens += row.output_ids
        self.times.append(time)
        if row.finished_reason:
            self.final_row, self.ended_at = row, index
