"""Redacts whole messages, and what a capture's reader learned beside them."""

import dataclasses
import re
from collections.abc import Mapping, Sequence

from ts_wire.capture.coverage import Coverage
from ts_wire.capture.dialects import recognition, shapes
from ts_wire.capture.dialects.decoding import Catalog
from ts_wire.capture.dialects.privacy import Treatment
from ts_wire.capture.dialects.signals import Signal
from ts_wire.capture.message import CapturedMessage, ConnectionChange
from ts_wire.capture.redaction.policy import public_words
from ts_wire.capture.redaction.pseudonyms import Pseudonyms
from ts_wire.capture.redaction.values import ValueRedactor, blank_bytes
from ts_wire.codec import backends, plan
from ts_wire.codec.formats import is_pickle
from ts_wire.codec.limits import DEFAULT_LIMITS
from ts_wire.codec.plan import Kind, Node
from ts_wire.errors import WireError
from ts_wire.frames import ABORT_RIDS, EngineDead
from ts_wire.observer.findings import Finding, Findings
from ts_wire.wire import Wire

# No msgpack value starts with this byte.
_UNREADABLE = b"\xc1"
# A reader words these with nothing of the capture's but numbers and addresses.
_PLAIN_RULES = ("disconnected", "joined-late", "gap", "cut-off", "snap-length", "socket-types")
_HOST_AND_PORT = re.compile(r"\S+:[0-9]+\b")
_MORE = re.compile(r"and ([0-9,]+) more of this kind")
_LEFT_OUT = "the original capture had this finding, whose text may be private"


class Redactor:
    """Takes one capture's messages in order."""

    def __init__(self, classes: Mapping[str, type[Wire]] | None = None) -> None:
        self._catalog, self._pseudonyms = Catalog(classes), Pseudonyms()
        self._values = ValueRedactor(self._pseudonyms, public_words(self._catalog))

    def message(self, message: CapturedMessage) -> CapturedMessage:
        is_known_type = self._catalog.find(message.type_name or "") or message.type_name == "Abort"
        return CapturedMessage(
            self._frames(message),
            message.time,
            message.socket,
            message.sender,
            message.engine,
            peer=self._address(message.peer),
            type_name=message.type_name if is_known_type else None,
            address=self._address(message.address),
            changes=list(map(self._change, message.changes)),
        )

    def coverage(self, coverage: Coverage) -> Coverage:
        redacted = dataclasses.replace(
            coverage,
            findings=Findings(),
            last_changes=list(map(self._change, coverage.last_changes)),
        )
        for finding in coverage.findings.listed():
            if more := _MORE.fullmatch(finding.text):
                count = int(more[1].replace(",", ""))
                redacted.findings.count_more(finding.rule, finding.is_fault, count)
            else:
                text = self._finding_text(finding)
                redacted.findings.add(Finding(finding.rule, text, finding.is_fault, finding.index))
        return redacted

    def _finding_text(self, finding: Finding) -> str:
        may_name_a_path = re.search(r"[/\\@'\"]|\.[A-Za-z]", finding.text)
        if finding.rule not in _PLAIN_RULES or may_name_a_path:
            return _LEFT_OUT
        return _HOST_AND_PORT.sub(lambda found: self._pseudonyms.address(found[0]), finding.text)

    def _address(self, address: str | None) -> str | None:
        return address and self._pseudonyms.address(address)

    def _change(self, change: ConnectionChange) -> ConnectionChange:
        return change._replace(
            address=self._address(change.address), peer=self._address(change.peer)
        )

    def _frames(self, message: CapturedMessage) -> list[bytes]:
        frames = list(map(bytes, message.frames))
        dialect = self._catalog.dialect_of(message)
        _, value, error = self._catalog.decode(message, dialect)
        if not frames or isinstance(value, (EngineDead, Signal)):
            return frames
        payload, *tensors = shapes.payload_frames(frames)
        node = self._catalog.choose(message, dialect)[1]
        envelope = self._envelope(shapes.envelope_of(frames), fits=error is None)
        return [*envelope, *self._payload(payload, node, tensors, fits=error is None)]

    def _envelope(self, envelope: shapes.ZmqEnvelope, fits: bool) -> list[bytes]:
        if envelope.type_byte and not fits and envelope.type_byte not in recognition.TYPE_BYTES:
            envelope = envelope._replace(type_byte=_UNREADABLE)
        topic = envelope.topic and self._pseudonyms.digest(envelope.topic).encode()
        return envelope._replace(topic=topic).frames()

    def _payload(
        self, payload: bytes, node: Node, tensors: Sequence[bytes], fits: bool
    ) -> list[bytes]:
        backend = backends.active
        treatment = Treatment.NAME if node is ABORT_RIDS else Treatment.BLANK
        if not is_pickle(payload):
            try:
                value, end = backend.decode(plan.ANY, memoryview(payload), 0, None, DEFAULT_LIMITS)
                value, frames = self._values.payload(value, node, treatment, tensors, fits)
                trailing = _UNREADABLE * (len(payload) - end)
                return [backend.encode(plan.ANY, value, None, DEFAULT_LIMITS) + trailing, *frames]
            except (WireError, RecursionError):
                pass
        return [self._broken(payload, node), *(bytes(len(frame)) for frame in tensors)]

    def _broken(self, payload: bytes, node: Node) -> bytes:
        """Return a payload that is as unreadable. Its tag stays, since that still pairs a call."""
        if is_pickle(payload):
            return blank_bytes(payload)
        tag, start = shapes.peek_tag(payload), b""
        if tag is not None and node.kind is Kind.TAGGED:
            two_items = [self._values.tag(tag, node), None]
            start = backends.active.encode(plan.ANY, two_items, None, DEFAULT_LIMITS)[:-1]
            start += _UNREADABLE
        return start.ljust(len(payload), _UNREADABLE)
