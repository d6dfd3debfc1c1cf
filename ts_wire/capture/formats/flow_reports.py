"""What a capture's findings say about its flows: what is missing, and what cannot be read."""

from collections import Counter
from collections.abc import Mapping

from ts_wire.capture.coverage import Coverage
from ts_wire.capture.formats import limits
from ts_wire.capture.formats.flow import Flow
from ts_wire.capture.formats.zmtp import State
from ts_wire.capture.message import Socket
from ts_wire.text import counted

_PARTNERS = {
    "PUSH": {"PULL"},
    "PULL": {"PUSH"},
    "DEALER": {"ROUTER", "DEALER", "REP"},
    "ROUTER": {"ROUTER", "DEALER", "REQ"},
    "PUB": {"SUB", "XSUB"},
    "SUB": {"PUB", "XPUB"},
}
# The types that meet when an engine's input and output are swapped, on either link.
_SWAPPED = ({"PUSH"}, {"PULL"}, {"DEALER", "PULL"}, {"PUSH", "ROUTER"})
_MOST_REMEMBERED = 64


class FlowReports:
    """Makes findings of flows that are done.

    Attributes:
        cuts: How many packets or strings were cut short in flows that may be an engine's.
    """

    def __init__(self, coverage: Coverage, sockets: Mapping[str, Socket]) -> None:
        self.cuts = 0
        self._coverage, self._sockets = coverage, sockets
        self._encrypted: Counter[str] = Counter()
        self._clashes: set[str] = set()

    def check_socket_types(self, flow: Flow) -> None:
        """Report two sockets that cannot talk. They try again and again, so say it once."""
        other = flow.reverse
        if other is None or not (flow.socket_type and other.socket_type):
            return
        listener, caller = (flow, other) if flow.is_from_listener else (other, flow)
        bound, connecting = listener.socket_type, caller.socket_type
        if connecting in _PARTNERS.get(bound, {connecting}):
            return
        text = f"a {connecting} socket connects to the {bound} socket at {listener.source}"
        if text not in self._clashes and len(self._clashes) < _MOST_REMEMBERED:
            self._clashes.add(text)
            cause = "it has the wrong address"
            if {bound, connecting} in _SWAPPED:
                cause = "the input and output addresses are swapped"
            text = f"{text}, and these types clash, so no message can pass: {cause}"
            self._coverage.findings.fault("socket-types", text)

    def report(self, flow: Flow) -> None:
        findings, zmtp = self._coverage.findings, flow.zmtp
        if zmtp.mechanism in self._encrypted or (zmtp.mechanism and len(self._encrypted) < 8):
            self._encrypted[zmtp.mechanism] += 1
        if zmtp.is_outdated:
            findings.remark("unread-traffic", f"{flow} speaks ZMTP 2, which ts-wire cannot read")
        if zmtp.state in (State.UNRELATED, State.ENCRYPTED):
            return
        if flow.unread:
            amount = (
                f"{counted(flow.unread, 'ZMTP message')} ({counted(flow.unread_bytes, 'byte')})"
            )
            findings.remark(
                "unread-traffic", f"{flow} has {amount} of no engine that ts-wire knows"
            )
        if zmtp.oversized:
            self._coverage.has_gaps = True
            findings.fault(
                "limit",
                f"{flow} has {counted(zmtp.oversized, 'message')} past the limit of "
                f"{limits.in_mebibytes(limits.MESSAGE_BYTES)} or {limits.MESSAGE_FRAMES:,} frames",
            )
        is_ours = flow.socket is not None or not self._sockets.keys().isdisjoint(
            (flow.source, flow.target)
        )
        if flow.cuts and (is_ours or zmtp.may_be_zmtp or not self._sockets):
            self.cuts += flow.cuts
            self._coverage.has_gaps = True
        if is_ours or zmtp.is_greeted:
            self._report_damage(flow)

    def conclude(self, found_any: bool) -> None:
        for mechanism, flows in self._encrypted.items():
            # TLS is somebody else's traffic, unless there is nothing else.
            if mechanism != "TLS" or not found_any:
                text = f"cannot read {counted((flows + 1) // 2, 'connection')} encrypted with"
                self._coverage.findings.remark("encrypted", f"{text} {mechanism}")

    def _report_damage(self, flow: Flow) -> None:
        coverage, zmtp, tail = self._coverage, flow.zmtp, flow.lost_at_end()
        if flow.socket is not None and not zmtp.is_greeted and not zmtp.from_start:
            coverage.joined_late = True
            coverage.findings.remark("joined-late", f"{flow} was running before the capture began")
        if flow.gaps or tail:
            coverage.has_gaps = True
            gaps = counted(flow.gaps + 1 if tail else flow.gaps, "gap")
            lost = counted(flow.lost + tail, "byte")
            coverage.findings.remark(
                "gap", f"{flow} has {gaps}: the capture lacks {lost}, and any message in them"
            )
        if zmtp.broken_frames:
            coverage.has_gaps = True
            times = counted(zmtp.broken_frames, "time")
            coverage.findings.fault("unreadable", f"{flow} breaks ZMTP's framing, {times}")
        if zmtp.unfinished and not tail:
            text = f"{flow} ends {counted(zmtp.unfinished, 'byte')} into a message"
            coverage.findings.remark("cut-off", text)
