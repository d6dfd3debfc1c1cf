"""Finds the packet inside the tunnels of overlay networks: VXLAN, Geneve, GRE and IP in IP."""

from typing import NamedTuple

# Link types, as a pcap file numbers them.
ETHERNET, RAW_IP = 1, 101
_IPV4_IN_IP, _UDP, _IPV6_IN_IP, _GRE = 4, 17, 41, 47
_LINK_OF_ETHER_TYPE = {b"\x65\x58": ETHERNET, b"\x08\x00": RAW_IP, b"\x86\xdd": RAW_IP}
_UDP_HEADER = 8
_GENEVE_PORT = (6081).to_bytes(2, "big")
# A checksum, a key and a sequence number each add four bytes to GRE's header.
_GRE_OPTIONS = 0xB0


class Inner(NamedTuple):
    """Where a packet starts in a tunnel's payload, and with which link header."""

    link: int
    start: int


def inside(protocol: int, payload: bytes) -> Inner | None:
    """Return the packet that the payload of an IP packet carries, if it is a tunnel's."""
    if protocol in (_IPV4_IN_IP, _IPV6_IN_IP):
        return Inner(RAW_IP, 0)
    if len(payload) < _UDP_HEADER + 8:
        return None
    if protocol == _GRE:
        return _inner(payload[2:4], 4 + 4 * (payload[0] & _GRE_OPTIONS).bit_count())
    if protocol != _UDP:
        return None
    first = payload[_UDP_HEADER]
    if payload[2:4] == _GENEVE_PORT:
        return _inner(payload[10:12], _UDP_HEADER + 8 + 4 * (first & 0x3F))
    # VXLAN runs on many ports, so its header has to tell: one flag, and a reserved last byte.
    is_vxlan = first & 0x7F == 0x08 and payload[_UDP_HEADER + 7] == 0
    return Inner(ETHERNET, _UDP_HEADER + 8) if is_vxlan else None


def _inner(ether_type: bytes, start: int) -> Inner | None:
    link = _LINK_OF_ETHER_TYPE.get(ether_type)
    return None if link is None else Inner(link, start)
