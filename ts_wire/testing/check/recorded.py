"""Turns a recording or capture into steps that can be played again."""

import contextlib
from collections.abc import Iterator, Mapping

from ts_wire.capture import Capture, CapturedMessage, Entry, Timeline
from ts_wire.errors import DecodeError
from ts_wire.frames import ABORT, ADD, CONTROL, ENCODE
from ts_wire.messages.handshake import EngineCoreReadyResponse
from ts_wire.messages.internal import LoadSnapshot
from ts_wire.observer import meanings
from ts_wire.protocol.errors import MisuseError
from ts_wire.protocol.registrations import foreign_engine
from ts_wire.protocol.salvage import first_two
from ts_wire.testing.check.playback import Milestone, PlayStep


def recorded_steps(capture: Capture, is_gateway: bool) -> list[PlayStep]:
    """Return a capture's requests, each to be sent once the engine has got as far as it had then.

    Raises:
        MisuseError: It is damaged, has no requests, or is of another link or protocol.
    """
    requests: list[tuple[CapturedMessage, list[Milestone]]] = []
    # A call's step by the number of its message, and a job's by its id.
    steps: dict[int | str | None, int] = {}
    reached: dict[Milestone, None] = {}
    seen: set[Milestone] = set()
    for entry in map(Timeline().feed, capture):
        message = entry.message
        if message.socket is None:
            raise MisuseError(f"message {entry.index} of the recording names no socket")
        if message.socket == "output":
            reached |= dict.fromkeys(each for each in _milestones(entry, steps) if each not in seen)
            seen.update(reached)
        elif message.socket != "input" or not message.frames:
            continue
        elif message.sender == "engine":
            with contextlib.suppress(DecodeError):
                if name := foreign_engine(EngineCoreReadyResponse.decode_frames(message.frames)):
                    raise MisuseError(f"the recording is of {name}, which speaks another protocol")
        # A capture may also hold a controller's copies to its ranks, or another frontend.
        elif not requests or message.address == requests[0][0].address:
            is_job = isinstance(entry._meaning, meanings.Jobs)
            steps |= dict.fromkeys(entry.rids if is_job else [entry.index], len(requests))
            requests.append((message, [*reached]))
            reached = {}
    # A replay of what is left might seem to confirm a fix.
    for finding in capture.findings:
        if finding.is_fault:
            raise MisuseError(f"the recording cannot be replayed whole: {finding.text}")
    if not requests:
        raise MisuseError("the recording holds no requests to an engine")
    was_gateway = any(_is_of_gateway(message) for message, _ in requests)
    if was_gateway != is_gateway:
        link = "gateway" if was_gateway else "internal"
        raise MisuseError(f"the recording is of the {link} link, so replay it on that one")
    return [
        PlayStep(
            number, message.frames, message.engine, after, runs_to_end=(number, "ended") in seen
        )
        for number, (message, after) in enumerate(requests)
        # The frontend passes these on to its controller. They are stale, and ask for nothing.
        if is_gateway or first_two(message.frames)[0] != LoadSnapshot.tag()
    ]


def _is_of_gateway(message: CapturedMessage) -> bool:
    has_type_byte = len(message.frames) > 1 and message.frames[0] in (ADD, ABORT, CONTROL, ENCODE)
    return has_type_byte or message.engine is not None


def _milestones(output: Entry, steps: Mapping[int | str | None, int]) -> Iterator[Milestone]:
    if isinstance(output._meaning, meanings.Rows):
        batch = output._meaning.batch
        for rid, reason in zip(batch.rids or (), batch.finished_reasons, strict=False):
            if rid in steps:
                yield Milestone(steps[rid], "ended" if reason else "begun")
    elif output.reply_to in steps:
        yield Milestone(steps[output.reply_to], "begun")
