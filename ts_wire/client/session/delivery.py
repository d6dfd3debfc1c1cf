"""Hands each row of a batch to its stream, and holds it against the stream's count and bounds."""

from typing import Any

from ts_wire.client.native import short_cuts
from ts_wire.client.session import backlog, groups
from ts_wire.client.session.base import Session
from ts_wire.client.session.outputs import report_unexpected
from ts_wire.client.session.pending import Stream
from ts_wire.codec.limits import Limits
from ts_wire.messages.outputs import Columns, OutputRow
from ts_wire.protocol.errors import LostTokensError, QueueFullError
from ts_wire.protocol.multipart import Frames
from ts_wire.rules.rows import miscount
from ts_wire.text import counted, quoted
from ts_wire.wire import Message

MOST_UNREAD_BYTES = 128 << 20

# An output of fewer bytes has too few rows for the collector to matter.
_FEW_ROWS_BYTES = 256


def decode_large(family: type[Message], frames: Frames, limits: Limits) -> Any:
    """Return an output that may be a large batch, or None to leave it to the usual decoding."""
    if len(frames[0]) < _FEW_ROWS_BYTES or (native := short_cuts()) is None:
        return None
    return native.decode_untracked(family, frames, limits)


def deliver_batch(session: Session, columns: Columns, now: float) -> bool:
    """Return whether any row was for a stream of ours.

    Raises:
        DecodeError: A column is ragged. No row has been delivered then.
    """
    strangers: list[str] = []
    changes = len(session.changed)

    def deliver(row: OutputRow) -> None:
        stream = session.ids.find(row.rid)
        if stream is None:
            strangers.append(row.rid)
        else:
            _deliver_row(session, stream, row, now)

    native = short_cuts()
    if native is None or not native.deliver_columns(
        columns, session.ids.running, session.changed, now, deliver, session.finish
    ):
        for row in columns.rows():
            deliver(row)
    if session.groups:
        groups.end_step(session.groups, session.changed, changes)
    if strangers:
        _deliver_to_nobody(session, strangers)
    return len(strangers) < len(columns.values[0])


def _deliver_row(session: Session, stream: Stream, row: OutputRow, now: float) -> None:
    received = stream.received + len(row.output_ids)
    if row.completion_tokens != received and not _may_go_uncounted(session, stream, row):
        return
    stream.received, stream.deadline = received, now + stream.timeout
    row.rid = stream.rid
    if not stream.may_straddle:
        row.weight_version = stream.weight_version
    elif row.output_ids and stream.weight_version is not None:
        stream.may_straddle = False
    is_first = stream.gathered is None and not stream.rows_unread
    has_room = stream.gathered is None and len(stream.rows) < backlog.ROWS_KEPT_APART
    unread = 0
    if stream.wants_rows and (is_first or (has_room and backlog.is_light(row))):
        stream.rows.append(row)
    else:
        unread = backlog.gather(stream, row)
    # Asked anew: a reader that has come in the meantime may have found nothing to fetch.
    if stream.wants_rows:
        if stream.gathered is not None and len(stream.rows) < backlog.ROWS_KEPT_APART:
            backlog.release(stream)
        session.changed.append(stream)
    if row.finished_reason:
        session.finish(stream)
    elif unread > MOST_UNREAD_BYTES and not is_first:
        reason = f"was aborted with over {MOST_UNREAD_BYTES >> 20} MiB of tokens unread"
        session.fail(stream, QueueFullError(f"{stream.name} {reason}"))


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


def _deliver_to_nobody(session: Session, rids: list[str]) -> None:
    session.on_rows_of_aborted([rid for rid in rids if rid in session.ids.aborted])
    unknown = [rid for rid in rids if rid not in session.ids.aborted]
    if unknown:
        requests = counted(len(unknown), "unknown request")
        report_unexpected(session, f"tokens for {requests}, such as {quoted(unknown[0])}")
