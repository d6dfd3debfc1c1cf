"""Pins what the inspector says of each capture. Run this module to renew the snapshots."""

import dataclasses

import pytest

from tests.support import DATA
from ts_wire.capture import Capture, RequestRecord, Timeline

SNAPSHOTS = DATA / "snapshots"
MOST_RECORDS = 40
INPUTS = {
    path.name: path
    for folder in ("captures", "conversations", "outages")
    for path in sorted((DATA / folder).iterdir())
    if (SNAPSHOTS / f"{path.name}.txt").exists()
    or (__name__ == "__main__" and path.suffix != ".md")
}


def short(value):
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(short, value))}]"
    return f"{value:.4g}" if isinstance(value, float) else repr(value)


def report(path):
    capture, records = Capture(path), []
    timeline = Timeline(observe=records.append)
    entries = list(map(timeline.feed, capture))
    records += timeline.unfinished(capture)
    lines = [f"{each} {short(each.evidence)}" for each in timeline.findings(capture)]
    lines.append(" ".join(f"{e.index}:{e.reply_to}" for e in entries if e.reply_to))
    for record in records[:MOST_RECORDS]:
        values = [getattr(record, field.name) for field in dataclasses.fields(record)]
        lines.append(short(values[:-2] if isinstance(record, RequestRecord) else values))
    return "".join(f"{line}\n" for line in lines)


@pytest.mark.parametrize("name", INPUTS)
def test_findings_pairs_and_records(name):
    assert report(INPUTS[name]) == (SNAPSHOTS / f"{name}.txt").read_text("utf-8")


if __name__ == "__main__":
    for name, path in INPUTS.items():
        (SNAPSHOTS / f"{name}.txt").write_text(report(path), "utf-8", newline="\n")
