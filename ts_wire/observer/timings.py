"""One request's timings, tokens and stalls. They are kept only if somebody asks for records."""

from array import array
from collections.abc import Sequence

from ts_wire.observer.latencies import Latencies
from ts_wire.observer.likely_state import LikelyState
from ts_wire.observer.records import Stall, StateRecord

# A stall is a wait this long for one token, or a shorter one under a pause.
LONG_WAIT = 1.0
_LONG_HOLD = 0.1
_MOST_GAPS, _MOST_STALLS, _MOST_VERSIONS = 512, 16, 16


class Timings:
    """`index` and `elapsed` are those of the request's latest message.

    Attributes:
        gaps: Between outputs, for each token: an output that is not streamed holds many.
        prompt_ids: Kept, like `output_ids`, only for a tokenizer.
    """

    def __init__(
        self, index: int, elapsed: float | None, prompt: Sequence[int] | None, keeps_tokens: bool
    ) -> None:
        self.first_index = self.index = index
        self.elapsed = elapsed
        self.tokens = 0
        self.prompt_tokens = None if prompt is None else len(prompt)
        self.first_token_at: float | None = None
        self.longest_gap: float | None = None
        self.paused = 0.0
        self.gaps = Latencies(_MOST_GAPS)
        self.stalls: list[Stall] = []
        self.versions: list[str | None] = []
        self.prompt_ids: Sequence[int] = (prompt or ()) if keeps_tokens else ()
        self.output_ids = array("q") if keeps_tokens else None

    def add(
        self,
        index: int,
        now: float | None,
        tokens: Sequence[int],
        prompt_tokens: int,
        version: str | None,
        state: LikelyState,
    ) -> None:
        before = self.elapsed
        self.wait(now, len(tokens), state)
        self.index = index
        if self.prompt_tokens is None and prompt_tokens:
            self.prompt_tokens = prompt_tokens
        if not tokens:
            return
        if not self.tokens:
            self.first_token_at = now
        elif now is not None and before is not None:
            self.gaps.add((now - before) / len(tokens))
            self.longest_gap = max(self.longest_gap or 0.0, now - before)
        self.tokens += len(tokens)
        if self.versions[-1:] != [version] and len(self.versions) < _MOST_VERSIONS:
            self.versions.append(version)
        if self.output_ids is not None:
            self.output_ids.extend(token for token in tokens if 0 <= token < 1 << 32)

    def wait_in_vain(self, now: float | None, state: LikelyState, goes_on: bool) -> None:
        """Account for a last wait, which no output has ended."""
        waited = 0.0 if now is None or self.elapsed is None else now - self.elapsed
        if waited >= LONG_WAIT or (goes_on and waited > 0):
            self.longest_gap = max(self.longest_gap or 0.0, waited)
        self.wait(now, 0, state)

    def wait(self, now: float | None, tokens: int, state: LikelyState) -> None:
        """Account for the time since the latest message."""
        before, self.elapsed = self.elapsed, now
        if now is None or before is None:
            return
        longest, holder, paused_before = _LONG_HOLD, None, self.paused
        was_held = state.hold is not None or state.last_release > self.index
        for hold in state.holds_since(self.index, now) if was_held else ():
            # A drain holds only what came after it.
            if hold.state == "draining" and (self.tokens or self.first_index < hold.index):
                continue
            held = overlap(hold, before, now)
            if hold.state != "loading":
                self.paused += held
            if held >= longest:
                longest, holder = held, hold
        if holder is not None:
            # If the hold is the lesser part of the wait, it does not explain the rest.
            if max(self.paused - paused_before, longest) < (now - before) / 2:
                before = max(before, holder.start or before)
                now = before + longest
            self.stalls.append(Stall(before, now, hold_text(holder), holder.index))
        elif now - before >= LONG_WAIT * max(1, tokens):
            self.stalls.append(Stall(before, now, None, None))
        if len(self.stalls) > _MOST_STALLS:
            self.stalls.remove(min(self.stalls, key=lambda stall: stall.end - stall.start))


def overlap(hold: StateRecord, start: float, end: float) -> float:
    if hold.start is None or hold.end is None:
        return 0.0
    return max(0.0, min(end, hold.end) - max(start, hold.start))


def hold_text(hold: StateRecord) -> str:
    if hold.state == "asleep":
        return f"the engine was asleep ({hold.detail} released)"
    what = "loading weights" if hold.state == "loading" else hold.state
    return f"the engine was {what}" + (f" ({hold.detail})" if hold.detail else "")
