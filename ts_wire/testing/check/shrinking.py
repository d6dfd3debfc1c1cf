"""Makes a failing sequence shorter and plainer, trying the boldest cuts first.

A try that fails costs a restart of the engine, which may take minutes, and one that passes is
cheap. So the search aims to fail seldom: it starts from single steps, and not from the whole.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from ts_wire.messages.generate import TokenizedGenerateReqInput
from ts_wire.testing.check import reading
from ts_wire.testing.check.jobs import plain_job
from ts_wire.testing.check.oddities import Twist
from ts_wire.testing.check.playback import PlayStep

_MOST_SINGLE_TRIES = 32


def shrink(
    steps: Sequence[PlayStep], still_fails: Callable[[list[PlayStep]], bool]
) -> list[PlayStep]:
    """Return steps of which none can be left out. `still_fails` may end the search by raising."""
    for step in reversed(steps[-_MOST_SINGLE_TRIES:] if len(steps) > 1 else []):
        if still_fails([step]):
            return [step]
    kept, size = list(steps), len(steps) // 2
    while size:
        start = 0
        while start < len(kept) and len(kept) > 2:
            rest = kept[:start] + kept[start + size :]
            if len(rest) > 1 and still_fails(rest):
                kept = rest
            else:
                start += size
        size //= 2
    return kept


def simplify(
    steps: Sequence[PlayStep], is_gateway: bool, still_fails: Callable[[list[PlayStep]], bool]
) -> None:
    """Try each job with the plainest values: in all fields, or in all but its odd one."""
    kept = list(steps)
    for position, step in enumerate(steps):
        for plainer in _plainer(step, is_gateway):
            if still_fails(tried := [*kept[:position], plainer, *kept[position + 1 :]]):
                kept = tried
                break


def _plainer(step: PlayStep, is_gateway: bool) -> Iterator[PlayStep]:
    job = reading.request_in(step.frames, is_gateway)
    if not isinstance(job, TokenizedGenerateReqInput):
        return
    if reading.frames_of(job, is_gateway) != list(step.frames):
        return
    plain = plain_job("plain", 2)
    plain.rid = job.rid
    odd, is_twisted, _ = step.label.partition("=")
    candidates = [] if odd == "rid" else [("" if is_twisted else step.label, plain)]
    if is_twisted:
        value = getattr(job if hasattr(job, odd) else job.sampling_params, odd)
        candidates.append((step.label, Twist(odd, value).applied_to(plain)))
    for label, candidate in candidates:
        frames = reading.frames_of(candidate, is_gateway)
        if frames != list(step.frames) or label != step.label:
            yield dataclasses.replace(step, frames=frames, label=label)
