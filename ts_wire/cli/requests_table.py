"""The lines of `inspect --requests`."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from ts_wire.capture import RequestRecord, RequestStats
from ts_wire.cli.terminal import FAINT, FAULT, REMARK, STRONG, Line
from ts_wire.wording import RID_WIDTH, duration_text, value_text

_WIDTHS = (4, -RID_WIDTH - 2, 6, 7, 7, 11, 10, 11, 10, 10, -10, -1)
_HEADINGS = (
    *("#", "request", "engine", "prompt", "tokens", "first token", "usual gap", "longest gap"),
    *("paused", "duration", "ending", "weights"),
)
_TROUBLED = ("lost", "replaced", "unfinished", "error")


def heading() -> Line:
    return [(_row(_HEADINGS), FAINT)]


def request_lines(record: RequestRecord, is_full: bool) -> Iterator[Line]:
    engine = _cell(record.engine)
    cells = [
        str(record.index),
        value_text(record.rid, None if is_full else RID_WIDTH),
        engine if record.frontend == 1 else f"{record.frontend}/{engine}",
        _cell(record.prompt_tokens),
        _cell(record.tokens) + ("" if record.is_whole else "+"),
        *map(_time, (record.first_token, record.usual_gap, record.longest_gap)),
        *map(_time, (record.paused or None, record.duration)),
        record.ending,
        _versions(record.weight_versions),
    ]
    yield [(_row(cells), FAULT if record.is_faulty or record.ending in _TROUBLED else "")]
    for stall in record.stalls:
        cause = f": {stall.cause}, since #{stall.since}" if stall.cause else ""
        text = f"stalled for {duration_text(stall.end - stall.start)} from {stall.start:.3f}"
        yield [(f"{'':6}{text}{cause}", REMARK)]
    for name, said in ("prompt", record.prompt), ("output", record.output):
        if said is not None:
            yield [(f"{'':6}{name}: ", FAINT), (value_text(said, None if is_full else 400), "")]


def percentile_lines(stats: RequestStats) -> Iterator[Line]:
    table = stats.percentiles()
    if table:
        shares = next(iter(table.values()))
        yield []
        yield [(f"{'':14}" + "".join(f"{name:>12}" for name in shares), STRONG)]
    for name, values in table.items():
        is_count = name.endswith("tokens")
        cells = (f"{v:,.0f}" if is_count else duration_text(v) for v in values.values())
        yield [(f"{name.replace('_', ' '):14}" + "".join(f"{cell:>12}" for cell in cells), "")]


def request_to_json(record: RequestRecord) -> dict[str, Any]:
    data = asdict(record) | {"stalls": [_rounded(stall._asdict()) for stall in record.stalls]}
    return _rounded(
        {k: v for k, v in data.items() if v is not None or k not in ("prompt", "output")}
    )


def _rounded(data: dict[str, Any]) -> dict[str, Any]:
    return {key: round(v, 6) if isinstance(v, float) else v for key, v in data.items()}


def _versions(versions: list[str | None]) -> str:
    if not any(versions):
        return "-"
    return " then ".join("earlier" if each is None else value_text(each, 24) for each in versions)


def _row(cells: Sequence[str]) -> str:
    """A negative width aligns to the left."""
    pairs = zip(cells, _WIDTHS, strict=True)
    return "  ".join(
        cell.ljust(-width) if width < 0 else cell.rjust(width) for cell, width in pairs
    )


def _cell(number: int | None) -> str:
    return "-" if number is None else f"{number:,}"


def _time(seconds: float | None) -> str:
    return "-" if seconds is None else duration_text(seconds)
