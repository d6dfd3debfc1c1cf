"""Hands each row of a batch to its stream, and holds it against the stream's count and bounds."""

from collections.abc import Callable
from typing import Any

from ts_wire.client.native import short_cuts
from ts_wire.client.session import backlog, groups
from ts_wire.client.session.base import Session
from ts_wire.client.session.outputs import report_unexpected
from ts_wire.client.session.pending import Stream
from ts_wire.messages.bases import Batch
from ts_wire.messages.outputs import Columns, OutputRow
from ts_wire.protocol.errors import LostTokensError, QueueFullError
from ts_wire.protocol.multipart import Frames
from ts_wire.rules.rows import miscount
from ts_wire.text import counted, quoted

MOST_UNREAD_BYTES = 128 << 20


class Dispatcher:
    """Serves one session, whose link has batches like `sample`.

    Args:
        columns_of: Takes such a batch apart.
        may_be_ragged: `columns_of` takes a column that is neither empty nor full for unused.
    """

    def __init__(
        self,
        session: Session,
        sample: Batch,
        columns_of: Callable[[Any], Columns],
        *,
        may_be_ragged: bool,
    ) -> None:
        self._columns_of = columns_of
        # Reads frames in place of the codec, and gives None for those that it leaves to that.
        self.scan: Callable[[Frames], Any] = lambda frames: None
        if (native := short_cuts()) is not None:
            scanner = native.Scanner(columns_of(sample), columns_of, may_be_ragged, session.limits)
            self.scan = scanner.scan
            self._dealer = native.Dealer(session.ids.running, session.changed)

    def deliver(self, session: Session, batch: Any, now: float) -> Stream | None:
        """Take a decoded or a scanned batch. Return one of its streams, if any is ours.

        Raises:
            DecodeError: A column is ragged. No row has been delivered then.
        """
        strangers: list[str] = []
        changes, addressee = len(session.changed), None

        def deliver(row: OutputRow) -> None:
            nonlocal addressee
            stream = session.ids.find(row.rid)
            if stream is None:
                strangers.append(row.rid)
            else:
                addressee = addressee or stream
                _deliver_row(session, stream, row, now)

        if isinstance(batch, Batch):
            for row in self._columns_of(batch).rows():
                deliver(row)
        else:
            addressee = self._dealer.deal(batch, now, deliver, session.finish) or addressee
        if session.groups:
            groups.end_step(session.groups, session.changed, changes)
        if strangers:
            _deliver_to_nobody(session, strangers)
        return addressee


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
