"""From packets to TCP streams to messages."""

import re
from collections.abc import Iterator

from ts_wire.capture.formats.format import Fit, InputFormat, Sample, Source
from ts_wire.capture.message import CapturedMessage

_MAGICS = tuple(
    map(bytes.fromhex, ["d4c3b2a1", "a1b2c3d4", "4d3cb2a1", "a1b23c4d", "34cdb2a1", "a1b2cd34"])
)
_PCAPNG = re.compile(rb"\n\r\r\n....(?:\x4d\x3c\x2b\x1a|\x1a\x2b\x3c\x4d)", re.DOTALL)


def _fit(sample: Sample) -> Fit:
    is_pcap = sample.head.startswith(_MAGICS) or _PCAPNG.match(sample.head)
    return Fit.CERTAIN if is_pcap else Fit.NONE


def _read(source: Source) -> Iterator[CapturedMessage]:
    from ts_wire.capture.formats.pcap.reader import read_pcap

    return read_pcap(source.stream, source.coverage, source.catalog)


PCAP = InputFormat("pcap", _fit, _read, is_binary=True)
