"""Hands each output to the call or stream that it belongs to, and reports the rest."""

from collections.abc import Iterable

from ts_wire.errors import DecodeError
from ts_wire.messages.control_families import ControlOutput
from ts_wire.messages.outputs import OutputRow
from ts_wire.protocol.errors import BrokenReplyError, QueueFullError, UnexpectedMessageError
from ts_wire.protocol.lanes import Lane
from ts_wire.protocol.pending import Frames, Pending
from ts_wire.protocol.salvage import first_two
from ts_wire.protocol.session import Session
from ts_wire.text import counted, quoted

MOST_UNREAD_TOKENS = 1 << 20


def deliver_reply(session: Session, reply: ControlOutput, frames: Frames) -> None:
    lane = session.lanes.get(reply.tag())
    if lane is None or not lane.owed:
        report_unexpected(session, f"a surplus or unsolicited {reply.tag()}")
    elif type(reply) is lane.reply_type:
        _count(session, lane, reply)
    else:
        _count_as_declared(session, lane, frames)


def deliver_rows(session: Session, rows: Iterable[OutputRow], now: float) -> None:
    strangers = []
    for row in rows:
        stream = session.streams.get(row.rid)
        if stream is None or not stream.sent_to:
            if row.rid not in session.aborted:
                strangers.append(row.rid)
            continue
        stream.put(row)
        stream.deadline = now + stream.timeout
        if row.finished_reason:
            session.finish(stream)
        elif stream.unread_tokens > MOST_UNREAD_TOKENS:
            reason = f"was aborted with over {MOST_UNREAD_TOKENS:,} tokens unread"
            session.fail(stream, QueueFullError(f"{stream.name} {reason}"))
        else:
            stream.notify()
    if strangers:
        requests = counted(len(strangers), "unknown request")
        report_unexpected(session, f"tokens for {requests}, such as {quoted(strangers[0])}")


def deliver_broken(session: Session, frames: Frames, error: DecodeError, batch_tag: str) -> None:
    """Fail whatever an output that did not decode was meant for."""
    tag, rids = first_two(frames)
    lane = session.lanes.get(tag) if isinstance(tag, str) else None
    if lane is not None and lane.owed:
        _count_as_declared(session, lane, frames)
        return
    session.port.report(error)
    if tag == batch_tag:
        # Carrying on would leave a silent gap in the tokens.
        is_readable = isinstance(rids, list) and all(isinstance(rid, str) for rid in rids)
        for rid in rids if is_readable else list(session.streams):
            stream = session.streams.get(rid)
            if stream is not None and stream.sent_to:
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
        reply = lane.reply_type.decode_frames(frames)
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
        session.finish(lane.call)
