"""Where a record lies on a timeline, for the page and the trace file."""

from ts_wire.observer.records import CallRecord, Record, RequestRecord


def span_of(record: Record, is_timed: bool, message_count: int) -> tuple[float, float]:
    """Return the start and the end: in seconds or, for a capture without times, in messages."""
    if not is_timed:
        last = record.reply_index if isinstance(record, CallRecord) else record.last_index
        is_open = isinstance(record, RequestRecord) and record.ending == "unfinished"
        return record.index, message_count if is_open or last is None else last
    start = record.start or 0.0
    end = start + (record.duration or 0.0) if isinstance(record, RequestRecord) else record.end
    # A clock that was set back gives a span of no length, and not a negative one.
    return start, start if end is None else max(start, end)
