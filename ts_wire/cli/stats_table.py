"""The table of `inspect --stats`."""

from collections.abc import Iterator

from ts_wire.capture.frontends.entry import tag_text
from ts_wire.capture.frontends.stats import Stats
from ts_wire.cli.terminal import STRONG, Line
from ts_wire.observer.latencies import Latencies
from ts_wire.wording import duration_text

_HEADINGS = ["type", "count", "bytes", "answers", "median", "p99", "max"]


def stats_lines(stats: Stats) -> Iterator[Line]:
    rows = sorted(stats.rows.items(), key=lambda item: (-item[1].count, item[0]))
    count, size = sum(row.count for _, row in rows), sum(row.size for _, row in rows)
    table = [
        _HEADINGS,
        *(
            [tag_text(name), f"{row.count:,}", f"{row.size:,}", *_latency_cells(row.latencies)]
            for name, row in rows
        ),
        ["total", f"{count:,}", f"{size:,}", *_latency_cells(Latencies())],
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        numbers = (cell.rjust(width) for cell, width in zip(cells[1:], widths[1:], strict=True))
        style = STRONG if cells is table[0] or cells is table[-1] else ""
        yield [("  ".join([cells[0].ljust(widths[0]), *numbers]), style)]


def _latency_cells(latencies: Latencies) -> list[str]:
    if not latencies.count:
        return [""] * 4
    seconds = latencies.quantile(0.5), latencies.quantile(0.99), latencies.longest
    return [f"{latencies.count:,}", *map(duration_text, seconds)]
