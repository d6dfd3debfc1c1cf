"""The packets of a pcap or pcapng file.

dpkt parses pcapng's descriptions of interfaces. The other headers are read with `struct`, which is
several times faster than building dpkt's object for each.
"""

import struct
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple, TypeAlias

from ts_wire.capture.coverage import Coverage
from ts_wire.capture.formats.binary import read_up_to, refilled
from ts_wire.capture.formats.pcap.segments import PARSING_ERRORS
from ts_wire.capture.formats.pcap.skimming import Skimmer
from ts_wire.capture.message import CaptureError

# Time, link type, a buffer, where the packet starts and ends in it, and its length on the wire.
Packet: TypeAlias = tuple[float | None, int, bytes, int, int, int]

_LARGEST_PACKET = 1 << 27
# By magic number: ticks in a second, and the size of a packet's header.
_PCAP_KINDS = {0xA1B2C3D4: (1e6, 16), 0xA1B23C4D: (1e9, 16), 0xA1B2CD34: (1e6, 24)}
_SECTION, _INTERFACE = 0x0A0D0D0A, 1
_ENHANCED, _SIMPLE, _OBSOLETE = 6, 3, 2
_SMALLEST_BLOCK = 12
_FILE_HEADER, _PACKET_HEADER = 24, 16
# Stands for the packets that a skimmer took.
SKIMMED: Packet = (None, -1, b"", 0, 0, 0)


class _Interface(NamedTuple):
    link: int
    ticks: int
    epoch: int


def read_packets(
    stream: BinaryIO, coverage: Coverage, skimmer: Skimmer | None = None
) -> Iterator[Packet]:
    """Raises CaptureError if the file does not start with a header of either format."""
    head = read_up_to(stream, _FILE_HEADER)
    if int.from_bytes(head[:4], "big") == _SECTION:
        return _read_pcapng(stream, head, coverage, skimmer)
    for order in "<>" if len(head) == _FILE_HEADER else ():
        if struct.unpack_from(order + "I", head)[0] in _PCAP_KINDS:
            return _read_pcap(stream, head, order, coverage, skimmer if order == "<" else None)
    raise CaptureError("this is no pcap or pcapng file: its header is missing or cut off")


def _file_header(data: bytes, at: int, order: str) -> tuple[float, int, int]:
    """Return the ticks in a second, the size of a packet's header, and the link type."""
    magic, link = struct.unpack_from(order + "I16xI", data, at)
    return *_PCAP_KINDS[magic], link & 0xFFFF


def _read_pcap(
    stream: BinaryIO, head: bytes, order: str, coverage: Coverage, skimmer: Skimmer | None
) -> Iterator[Packet]:
    ticks, skip, link = _file_header(head, 0, order)
    unpack = struct.Struct(order + "IIII").unpack_from
    data, at, offset, needed = b"", 0, _FILE_HEADER, skip
    while len(data := refilled(stream, data[at:], needed)) >= needed:
        at, size, needed = 0, len(data), skip
        while at + skip <= size:
            if skimmer and skip == _PACKET_HEADER:
                before, at = at, skimmer.in_pcap(data, at, ticks, link)
                if at > before:
                    yield SKIMMED
                    continue
            seconds, fraction, captured, length = unpack(data, at)
            end = at + skip + captured
            if end > size:
                needed = end - at
                break
            if not captured:
                # No packet is empty. The header of a file that was appended to this one looks so.
                if seconds not in _PCAP_KINDS:
                    return _no_packet(coverage, offset + at, data[at:])
                if at + _FILE_HEADER > size:
                    needed = _FILE_HEADER
                    break
                ticks, skip, link = _file_header(data, at, order)
                at, needed = at + _FILE_HEADER, skip
                continue
            yield seconds + fraction / ticks, link, data, at + skip, end, length
            at = end
        offset += at
        if needed > _LARGEST_PACKET:
            return _damaged(coverage, offset)
    if data:
        _cut_off(coverage, offset)


def _read_pcapng(
    stream: BinaryIO, data: bytes, coverage: Coverage, skimmer: Skimmer | None
) -> Iterator[Packet]:
    interfaces: list[_Interface] = []
    order, at, offset, needed = "<", 0, 0, _SMALLEST_BLOCK
    block_head, enhanced = _block_readers(order)
    while len(data := refilled(stream, data[at:], needed)) >= needed:
        at, size, needed = 0, len(data), _SMALLEST_BLOCK
        while at + _SMALLEST_BLOCK <= size:
            if skimmer and order == "<":
                before, at = at, skimmer.in_pcapng(data, at, interfaces)
                if at > before:
                    yield SKIMMED
                    continue
            kind, length = block_head(data, at)
            if kind == _SECTION:
                order = ">" if data[at + 8] == 0x1A else "<"
                block_head, enhanced = _block_readers(order)
                length, interfaces = block_head(data, at)[1], []
            if length < _SMALLEST_BLOCK or length & 3 or length > _LARGEST_PACKET:
                return _damaged(coverage, offset + at)
            end = at + length
            if end > size:
                needed = length
                break
            try:
                if kind == _ENHANCED:
                    interface, high, low, captured, original = enhanced(data, at)
                    link, ticks, epoch = interfaces[interface]
                    time = epoch + (high << 32 | low) / ticks
                    yield time, link, data, at + 28, min(at + 28 + captured, end - 4), original
                else:
                    yield from _other_block(kind, data[at:end], order, interfaces)
            except PARSING_ERRORS:
                return _damaged(coverage, offset + at)
            at = end
        offset += at
    if data:
        _cut_off(coverage, offset)


def _block_readers(order: str) -> tuple[Any, Any]:
    return struct.Struct(order + "II").unpack_from, struct.Struct(order + "8xIIIII").unpack_from


def _other_block(
    kind: int, block: bytes, order: str, interfaces: list[_Interface]
) -> Iterator[Packet]:
    if kind == _INTERFACE:
        interfaces.append(_interface(block, order))
    elif kind == _SIMPLE:
        (length,) = struct.unpack_from(order + "8xI", block)
        yield None, interfaces[0].link, block, 12, min(12 + length, len(block) - 4), length
    elif kind == _OBSOLETE:
        interface, high, low, captured, length = struct.unpack_from(order + "8xH2xIIII", block)
        link, ticks, epoch = interfaces[interface]
        end = min(28 + captured, len(block) - 4)
        yield epoch + (high << 32 | low) / ticks, link, block, 28, end, length


def _interface(block: bytes, order: str) -> _Interface:
    import dpkt

    pcapng = dpkt.pcapng
    kind = pcapng.InterfaceDescriptionBlock if order == ">" else pcapng.InterfaceDescriptionBlockLE
    try:
        description, ticks, epoch = kind(block), 10**6, 0
    except dpkt.Error as error:
        raise ValueError(error) from None
    for option in description.opts:
        if option.code == pcapng.PCAPNG_OPT_IF_TSRESOL:
            ticks = (2 if option.data[0] & 0x80 else 10) ** (option.data[0] & 0x7F)
        elif option.code == pcapng.PCAPNG_OPT_IF_TSOFFSET:
            (epoch,) = struct.unpack(order + "q", option.data)
    return _Interface(description.linktype, ticks, epoch)


def _no_packet(coverage: Coverage, offset: int, rest: bytes) -> None:
    if rest.strip(b"\0"):
        return _damaged(coverage, offset)
    coverage.findings.remark("cut-off", f"the packets end at byte {offset:,}, and zeros follow")


def _damaged(coverage: Coverage, offset: int) -> None:
    text = f"the file is damaged at byte {offset:,}, and nothing after that can be read"
    coverage.findings.fault("unreadable", text)


def _cut_off(coverage: Coverage, offset: int) -> None:
    coverage.findings.remark("cut-off", f"the file ends inside the packet at byte {offset:,}")
