"""Hands each output to the call or stream that it belongs to, and reports the rest."""

from collections.abc import Iterable

from ts_wire.client.session.base import Session
from ts_wire.client.session.lanes import Lane
from ts_wire.client.session.pending import Pending, Stream
from ts_wire.codec.limits import Limits
from ts_wire.errors import DecodeError
from ts_wire.messages.control_families import ControlOutput
from ts_wire.messages.outputs import OutputRow
from ts_wire.protocol.errors import (
    BrokenReplyError,
    LostTokensError,
    QueueFullError,
    UnexpectedMessageError,
)
from ts_wire.protocol.multipart import Frames
from ts_wire.protocol.rows import merge_into
from ts_wire.protocol.salvage import first_two
from ts_wire.rules.rows import miscount
from ts_wire.text import counted, quoted

MOST_UNREAD_BYTES = 128 << 20
_ROWS_KEPT_APART = 63
_LIST_OF_IDS = Limits(max_values=1 << 16)
_LIGHT_TOKENS = 64
# About what Python spends on a token, and on a further log probability with its id.
_TOKEN_BYTES, _ENTRY_BYTES = 128, 80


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


def deliver_rows(session: Session, rows: Iterable[OutputRow], now: float) -> None:
    """Give each row to its stream. This runs for every token, so the usual case is spelt out."""
    find, note_change = session.ids.running.get, session.changed.append
    strangers = []
    for row in rows:
        stream = find(row.rid)
        if stream is None:
            stream = session.ids.renamed.get(row.rid)
            if stream is None:
                strangers.append(row.rid)
                continue
            row.rid = stream.rid
        received = stream.received + len(row.output_ids)
        if row.completion_tokens != received and not _may_go_uncounted(session, stream, row):
            continue
        stream.received, stream.deadline = received, now + stream.timeout
        unread = stream.rows
        if stream.overflow is None and (
            not unread or (len(unread) < _ROWS_KEPT_APART and _is_light(row))
        ):
            unread.append(row)
        else:
            _put_behind(session, stream, row)
        if row.finished_reason:
            session.finish(stream)
        else:
            note_change(stream)
    if strangers:
        _deliver_to_nobody(session, strangers)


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


def _may_go_uncounted(session: Session, stream: Stream, row: OutputRow) -> bool:
    """Take a row whose count is not ours. Unless it has no count, that fails the stream."""
    received = stream.received + len(row.output_ids)
    fault = miscount(received, row.completion_tokens)
    if fault is None:
        stream.is_counted = False
        return True
    error = LostTokensError(f"{stream.name} has {fault} ({session.port.where})")
    error.missing = row.completion_tokens - received
    session.fail(stream, error, is_running=not row.finished_reason)
    return False


def _put_behind(session: Session, stream: Stream, row: OutputRow) -> None:
    """Keep a row for a reader that lags. One long row costs far less than many short ones."""
    if len(stream.rows) < _ROWS_KEPT_APART:
        stream.release_overflow()
    sizes, size = stream.sizes, _size_of(row)
    if stream.overflow is not None:
        merge_into(stream.overflow, row)
        sizes[-1] += size
    else:
        # The reader has taken the oldest rows since these were noted.
        del sizes[: max(0, len(sizes) - len(stream.rows))]
        sizes.append(size)
        if len(stream.rows) < _ROWS_KEPT_APART:
            stream.rows.append(row)
        else:
            stream.overflow = row
    if sum(sizes) > MOST_UNREAD_BYTES and not row.finished_reason:
        reason = f"was aborted with over {MOST_UNREAD_BYTES >> 20} MiB of tokens unread"
        session.fail(stream, QueueFullError(f"{stream.name} {reason}"))


def _is_light(row: OutputRow) -> bool:
    """Return whether a row is too small to be worth counting among a few."""
    return len(row.output_ids) < _LIGHT_TOKENS and not (
        row.output_top_logprobs_val or row.input_token_logprobs_val or row.input_top_logprobs_val
    )


def _size_of(row: OutputRow) -> int:
    if _is_light(row):
        return _TOKEN_BYTES * len(row.output_ids)
    tops = [*(row.output_top_logprobs_val or ()), *(row.input_top_logprobs_val or ())]
    # A list costs about as much as two entries.
    entries = sum([2 + len(top or ()) for top in tops]) + len(row.input_token_logprobs_val or ())
    return _TOKEN_BYTES * len(row.output_ids) + _ENTRY_BYTES * entries


def _deliver_to_nobody(session: Session, rids: list[str]) -> None:
    session.on_rows_of_aborted([rid for rid in rids if rid in session.ids.aborted])
    unknown = [rid for rid in rids if rid not in session.ids.aborted]
    if unknown:
        requests = counted(len(unknown), "unknown request")
        report_unexpected(session, f"tokens for {requests}, such as {quoted(unknown[0])}")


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
