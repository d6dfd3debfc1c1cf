"""Makes a failing sequence shorter and plainer, trying the boldest cuts first.

A try that fails costs a restart of the engine, which may take minutes, and one that passes is
cheap. So the search aims to fail seldom: it starts from single steps, and not from the whole.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from ts_wire.messages.generate import TokenizedGenerateReqInput
from ts_wire.testing.conformance import reading
from ts_wire.testing.conformance.jobs import plain_job
from ts_wire.testing.conformance.playback import Step

_MOST_SINGLE_TRIES = 32


def shrink(steps: Sequence[Step], still_fails: Callable[[list[Step]], bool]) -> list[Step]:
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
    steps: Sequence[Step], is_gateway: bool, still_fails: Callable[[list[Step]], bool]
) -> None:
    """Try each job with the plainest values, in all fields but the one that made it odd."""
    kept = list(steps)
    for position, step in enumerate(steps):
        for plainer in _plainer(step, is_gateway):
            if still_fails(tried := [*kept[:position], plainer, *kept[position + 1 :]]):
                kept = tried
                break


def _plainer(step: Step, is_gateway: bool) -> Iterator[Step]:
    job = reading.request_in(step.frames, is_gateway)
    if not isinstance(job, TokenizedGenerateReqInput):
        return
    if reading.frames_of(job, is_gateway) != list(step.frames):
        return
    odd = step.label.partition("=")[0]
    plain = plain_job("plain", 2)
    plain.rid = job.rid
    for source, target in (job, plain), (job.sampling_params, plain.sampling_params):
        if odd in source.__dataclass_fields__:
            setattr(target, odd, getattr(source, odd))
    frames = reading.frames_of(plain, is_gateway)
    if frames != list(step.frames):
        yield dataclasses.replace(step, frames=frames)
