"""Hands each reply to its call, and fails whatever a broken output was meant for."""

from ts_wire.client.session.base import Session
from ts_wire.client.session.lanes import Lane
from ts_wire.client.session.pending import Pending
from ts_wire.codec.limits import Limits
from ts_wire.errors import DecodeError
from ts_wire.messages.control_families import ControlOutput
from ts_wire.protocol.errors import (
    BrokenReplyError,
    UnexpectedMessageError,
)
from ts_wire.protocol.multipart import Frames
from ts_wire.protocol.salvage import first_two
from ts_wire.text import quoted

_LIST_OF_IDS = Limits(max_values=1 << 16)


def deliver_reply(session: Session, reply: ControlOutput, frames: Frames) -> bool:
    """Return whether the reply was owed."""
    lane = session.lanes.get(reply.tag())
    if lane is None or not lane.owed:
        report_unexpected(session, f"a surplus or unsolicited {reply.tag()}")
        session.on_surplus_reply(reply)
        return False
    if type(reply) is lane.reply_type:
        _count(session, lane, reply)
    else:
        _count_as_declared(session, lane, frames)
    return True


def deliver_broken(session: Session, frames: Frames, error: DecodeError, batch_tag: str) -> None:
    """Fail whatever an output that did not decode was meant for."""
    tag, rids = first_two(frames, _LIST_OF_IDS)
    lane = session.lanes.get(tag) if isinstance(tag, str) else None
    if lane is not None and lane.owed:
        _count_as_declared(session, lane, frames)
        return
    session.port.report(error)
    if tag == batch_tag:
        # Carrying on would leave a silent gap in the tokens.
        ids = session.ids
        is_readable = isinstance(rids, list) and all(isinstance(rid, str) for rid in rids)
        for rid in rids if is_readable else [*ids.running, *ids.renamed]:
            stream = ids.find(rid)
            if stream is not None:
                fail_broken(session, stream, error)


def fail_broken(session: Session, item: Pending, cause: DecodeError) -> None:
    error = BrokenReplyError(f"{item.name} got a broken reply: {cause} ({session.port.where})")
    error.__cause__, error.path, error.offset = cause, cause.path, cause.offset
    session.fail(item, error)


def report_unexpected(session: Session, what: str) -> None:
    session.port.report(UnexpectedMessageError(f"dropped {what}"))


def _count_as_declared(session: Session, lane: Lane, frames: Frames) -> None:
    """A program's own reply class may be one that decoding by tag alone does not pick."""
    try:
        reply = lane.reply_type.decode_frames(frames, limits=session.limits)
    except DecodeError as error:
        session.port.report(error)
        if lane.call is not None:
            fail_broken(session, lane.call, error)
        lane.owed -= 1
        session.lane_changed(lane)
    else:
        _count(session, lane, reply)


def _count(session: Session, lane: Lane, reply: ControlOutput) -> None:
    lane.owed -= 1
    session.lane_changed(lane)
    if lane.call is None:
        success, message = reply.outcome()
        report_unexpected(session, f"a late {reply.tag()} ({success=}, {quoted(message)})")
        return
    lane.call.replies.append(reply)
    if not lane.owed:
        session.on_answered(lane.call)
