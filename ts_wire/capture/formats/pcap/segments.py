"""Finds the TCP segment in a packet.

Plain IPv4 and IPv6 take one `struct` call. dpkt unwraps the rest: VLAN tags, MPLS, IP options and
extension headers. A tunnel's packet is read again, from the link header inside it.
"""

import functools
import ipaddress
import struct
from collections.abc import Callable
from typing import TypeAlias

from ts_wire.capture.formats.pcap.tunnels import ETHERNET, RAW_IP, inside

# The flow's key (both addresses, then both ports), seq, ack, flags, the payload as captured,
# and the number of payload bytes that the snap length cut off.
Segment: TypeAlias = tuple[bytes, int, int, int, bytes, int]
SegmentReader: TypeAlias = Callable[[bytes, int, int, int], Segment | None]

FIN, SYN, RST, ACK = 0x01, 0x02, 0x04, 0x10
_TCP = 6
_IPV4, _IPV6 = b"\x08\x00", b"\x86\xdd"
_WRAPPERS = {b"\x81\x00", b"\x88\xa8", b"\x91\x00", b"\x88\x47"}
_FRAGMENT_BITS = 0x3FFF
_COOKED_V1, _COOKED_V2 = 113, 276
_LOOPBACK, _RAW_IP = (0, 108), (12, 14, RAW_IP, 228, 229)
_DEEPEST_TUNNEL = 4
# Each link header's size, and where its EtherType is: -1 if it has none.
LINK_HEADERS = {
    ETHERNET: (14, 12),
    _COOKED_V1: (16, 14),
    _COOKED_V2: (20, 0),
    **dict.fromkeys(_LOOPBACK, (4, -1)),
    **dict.fromkeys(_RAW_IP, (0, -1)),
}
# What dpkt raises for malformed input, beside its own `dpkt.Error`.
PARSING_ERRORS = (struct.error, ValueError, IndexError, AttributeError, RecursionError)


@functools.lru_cache(maxsize=64)
def segment_reader(link: int, depth: int = 0) -> SegmentReader | None:
    """Return the reader for a link type, or None if we do not know it."""
    if link not in LINK_HEADERS:
        return None
    skipped, type_at = LINK_HEADERS[link]
    header = f"{type_at}x2s{skipped - type_at - 2}x" if type_at >= 0 else f"{skipped}x0s"
    ipv4 = struct.Struct(f"!{header}BxH2xHxB2x12sIIBB")
    ipv6 = struct.Struct(f"!{header}4xHBx36sIIBB")
    unpack_ipv4, ipv4_size = ipv4.unpack_from, ipv4.size
    ipv4_type = _IPV4 if type_at >= 0 else b""

    def read(data: bytes, start: int, end: int, length: int) -> Segment | None:
        if end - start < ipv4_size:
            return None
        kind, version, size, fragment, protocol, key, seq, ack, words, flags = unpack_ipv4(
            data, start
        )
        if version == 0x45 and kind == ipv4_type:
            if fragment & _FRAGMENT_BITS:
                return None
            if protocol != _TCP:
                body = start + skipped + 20
                return _through_tunnel(protocol, data[body:end], start + length - body, depth)
            body = start + skipped + 20 + (words >> 4 << 2)
            # With segmentation offload, the IP header may give no length.
            stop = start + skipped + size if size else start + length
        elif version >> 4 == 6 and kind in (_IPV6, b"") and end - start >= ipv6.size:
            _, size, protocol, key, seq, ack, words, flags = ipv6.unpack_from(data, start)
            if protocol != _TCP:
                return _unwrap(kind or _IPV6, data[start + skipped : end], depth)
            body = start + skipped + 40 + (words >> 4 << 2)
            stop = start + skipped + 40 + size if size else start + length
        else:
            return _unwrap(kind or _IPV4, data[start + skipped : end], depth)
        if stop <= end:
            return key, seq, ack, flags, data[body:stop], 0
        return key, seq, ack, flags, data[body:end], max(0, stop - max(body, end))

    return read


def _through_tunnel(protocol: int, payload: bytes, length: int, depth: int) -> Segment | None:
    found = inside(protocol, payload) if depth < _DEEPEST_TUNNEL else None
    read = found and segment_reader(found.link, depth + 1)
    return (
        read(payload, found.start, len(payload), length - found.start) if found and read else None
    )


def _unwrap(ether_type: bytes, data: bytes, depth: int) -> Segment | None:
    if ether_type not in (_IPV4, _IPV6, *_WRAPPERS):
        return None
    import dpkt

    try:
        packet = dpkt.ethernet.Ethernet(bytes(12) + ether_type + data).data
        tcp = packet.data
        if getattr(packet, "mf", False) or getattr(packet, "offset", 0):
            return None
        if not isinstance(tcp, dpkt.tcp.TCP):
            return _through_tunnel(packet.p, bytes(tcp), len(tcp), depth)
        announced = packet.len if isinstance(packet, dpkt.ip.IP) else 40 + packet.plen
        headers = sum(map(len, getattr(packet, "all_extension_headers", ())))
        headers += 4 * packet.hl if isinstance(packet, dpkt.ip.IP) else 40
        missing = max(0, announced - headers - len(tcp))
        key = packet.src + packet.dst + struct.pack("!HH", tcp.sport, tcp.dport)
    except (dpkt.Error, *PARSING_ERRORS):
        return None
    return key, tcp.seq, tcp.ack, tcp.flags, bytes(tcp.data), missing


def ends_of(key: bytes) -> tuple[bytes, bytes]:
    """Return the source and the destination, each an address and a port."""
    half = len(key) // 2 - 2
    return key[:half] + key[-4:-2], key[half:-4] + key[-2:]


def reverse_of(key: bytes) -> bytes:
    source, destination = ends_of(key)
    return destination[:-2] + source[:-2] + destination[-2:] + source[-2:]


def end_text(end: bytes) -> str:
    address, port = ipaddress.ip_address(end[:-2]), int.from_bytes(end[-2:], "big")
    return f"{address}:{port}" if address.version == 4 else f"[{address}]:{port}"
