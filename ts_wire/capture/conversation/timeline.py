"""Decodes the messages of a capture one by one, and finds the faults of their conversation."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, final

from ts_wire.capture.conversation import checks
from ts_wire.capture.conversation.calls import Calls
from ts_wire.capture.conversation.entry import HEADER, Entry, tag_text
from ts_wire.capture.conversation.requests import Requests
from ts_wire.capture.dialects import fields
from ts_wire.capture.dialects.decoding import Catalog, plain_name
from ts_wire.capture.dialects.recognition import peek_tag
from ts_wire.capture.display.wording import printable
from ts_wire.capture.findings import Coverage, Finding, Findings
from ts_wire.capture.message import CapturedMessage
from ts_wire.errors import DecodeError, UnknownTagError, WireError
from ts_wire.frames import ADD, CONTROL, decode_request
from ts_wire.wire import Message, Wire

if TYPE_CHECKING:
    from ts_wire.capture.formats.sources import Capture

_Step: TypeAlias = Callable[[Entry], None]
_GENERATE = "TokenizedGenerateReqInput"
_MOST_REMEMBERED = 4096


@final
class Timeline:
    """Takes the messages of one frontend in order. Its memory does not grow with their number.

    Args:
        engines: How many engines answer a broadcast. By default it is learned.
        classes: Message classes by name, such as a schema's, to use instead of ts_wire's.
    """

    HEADER = HEADER

    def __init__(
        self, *, engines: int | None = None, classes: Mapping[str, type[Wire]] | None = None
    ) -> None:
        self._catalog = Catalog(classes)
        self._findings = Findings()
        self._newer = checks.NewerFields(self._findings)
        self._calls = Calls(engines)
        self._requests = Requests()
        self._count = 0
        self._start: float | None = None
        self._plans: dict[type, tuple[str, bool, bool, _Step | None]] = {}
        self._unknown_tags: set[str] = set()
        self._registered: set[object] = set()

    def feed(self, message: CapturedMessage) -> Entry:
        """Return the message's entry. If it does not decode, that has an `error`."""
        self._count = index = self._count + 1
        elapsed = time = message.time
        if time is not None:
            if self._start is None:
                self._start = time
            elapsed = time - self._start
        value = self._decode_quickly(message)
        if value is None:
            tag, value, error = self._catalog.decode(message)
            if error is not None:
                entry = Entry(index, message, tag, None, error, message.engine, elapsed)
                self._undecodable(entry)
                return entry
        tag, names_engine, has_structs, step = self._plans.get(type(value)) or self._plan(value)
        engine = value.engine_index if names_engine else message.engine
        entry = Entry(index, message, tag, value, None, engine, elapsed)
        if has_structs or getattr(value, "unknown_fields", None) is not None:
            self._newer.check(value, index)
        if step is not None:
            step(entry)
        return entry

    def findings(self, capture: "Capture | None" = None) -> list[Finding]:
        """Return what is wrong if the conversation ends here, faults first.

        Given the capture that the messages came from, it adds that one's findings, and does not
        blame the peers for what the capture missed.
        """
        coverage = Coverage() if capture is None else capture._coverage
        findings, excuse = Findings(), ""
        if coverage.joined_late or coverage.has_gaps:
            excuse = "the capture may have missed its request"
        findings.absorb(coverage.findings)
        findings.absorb(self._findings)
        self._calls.conclude(findings, coverage.engines)
        self._requests.conclude(findings)
        findings.absorb(self._calls.orphans, excuse)
        findings.absorb(self._requests.orphans, excuse)
        return findings.listed()

    def _decode_quickly(self, message: CapturedMessage) -> Any:
        """Decode the bulk of a capture in one native call. Return None for all the rest."""
        frames, catalog = message.frames, self._catalog
        if not catalog.is_built_in or message.type_name is not None or not frames:
            return None
        if catalog.unknown_tags and peek_tag(frames[-1]) in catalog.unknown_tags:
            return None
        try:
            if len(frames) == 1:
                return Message.decode(frames[0])
            if len(frames) == 2 and frames[0] in (ADD, CONTROL):
                return decode_request(frames)
        except DecodeError:
            pass
        return None

    def _plan(self, value: object) -> tuple[str, bool, bool, _Step | None]:
        cls = type(value)
        tag = plain_name(cls.tag()) if issubclass(cls, Wire) else cls.__name__
        types = {field.attribute: field.node.name for field in fields.fields_of(cls)}
        step = self._step_for(cls, tag, types)
        plan = tag, types.get("engine_index") == "int", bool(self._newer.nested_in(cls)), step
        self._plans[cls] = plan
        return plan

    def _step_for(self, cls: type, tag: str, types: Mapping[str, str]) -> _Step | None:
        if types.get("rids") in ("list[str]", "list[str] or nil") and "finished_reasons" in types:
            return self._batch_step(cls, types)
        if tag == "EngineCoreReadyResponse":
            return self._registration
        if tag == "EngineDead":
            return self._exit
        followers: dict[str, _Step] = {
            _GENERATE: self._requests.start,
            "TokenizedEmbeddingReqInput": self._requests.start,
            "BatchTokenizedGenerateReqInput": self._start_batch,
            "Abort": self._requests.abort,
            "AbortReq": self._requests.abort,
            "ControlCall": self._calls.call,
            "ControlReplySlim": self._calls.call_reply,
            "ReadyMessage": self._greeting,
        }
        follow = followers.get(tag) or self._control_step(tag)
        if follow is None:
            return None
        may_update_weights = tag in ("ControlCall", "UpdateWeightsFromDistributedReqInput")

        def step(entry: Entry) -> None:
            if may_update_weights:
                checks.check_weight_update(entry, self._findings)
            if entry.message.socket is not None:
                follow(entry)

        return step

    def _control_step(self, tag: str) -> _Step | None:
        if tag.endswith(fields.REPLY_SUFFIX):
            return self._calls.reply
        cls: Any = self._catalog.find(tag)
        reply_tag = tag.removesuffix("Input") + "Output"
        try:
            reply_tag = cls.reply_type().tag()
        except (AttributeError, TypeError, WireError):
            if not reply_tag.endswith(fields.REPLY_SUFFIX):
                return None
            if cls is not None and self._catalog.find(reply_tag) is None:
                return None
        return partial(self._calls.request, reply_tag, cls is not None)

    def _batch_step(self, cls: Any, types: Mapping[str, str]) -> _Step:
        columns, findings, requests = checks.Columns(cls), self._findings, self._requests
        feeds_gateway = cls.tag() == "BatchTokenIDOutSlim"
        checks_tokens = feeds_gateway and types.get("output_ids") == "list[list[int]]"

        def step(entry: Entry) -> None:
            batch = entry.value
            rids, reasons = batch.rids or [], batch.finished_reasons
            columns.check(entry, len(rids), findings)
            if checks_tokens:
                for tokens in batch.output_ids:
                    for token in tokens:
                        if token < 0:
                            text = f"{entry.tag}: the gateway drops a batch with the token {token}"
                            findings.fault("negative-token", text, entry.index)
                            break
            if entry.message.socket is not None:
                requests.output(entry, rids, reasons if type(reasons) is list else [])

        return step

    def _start_batch(self, entry: Entry) -> None:
        for request in fields.list_in(entry.value, "batch"):
            self._requests.start(
                Entry(entry.index, entry.message, _GENERATE, request, None, entry.engine, None)
            )

    def _greeting(self, entry: Entry) -> None:
        if entry.engine is not None:
            self._count_engine(entry, entry.engine)

    def _registration(self, entry: Entry) -> None:
        checks.check_registration(entry, self._findings)
        rank = getattr(entry.value, "data_parallel_rank", None)
        if entry.engine is not None:
            self._count_engine(entry, entry.engine)
        elif isinstance(rank, int):
            self._count_engine(entry, (rank, str(getattr(entry.value, "instance_id", ""))))

    def _count_engine(self, entry: Entry, identity: object) -> None:
        if len(self._registered) < _MOST_REMEMBERED:
            self._registered.add(identity)
            self._calls.registered = len(self._registered)
            if entry.engine is not None:
                self._calls.peers.setdefault(entry.engine, None)

    def _exit(self, entry: Entry) -> None:
        if entry.message.socket is not None:
            who = "an engine" if entry.engine is None else f"engine {entry.engine}"
            self._findings.fault("engine-exit", f"{who} exited (ENGINE_CORE_DEAD)", entry.index)

    def _undecodable(self, entry: Entry) -> None:
        text, in_conversation = printable(str(entry.error)), entry.message.socket is not None
        is_unknown = isinstance(entry.error, UnknownTagError) and len(entry.error.path) == 1
        if not (is_unknown and in_conversation):
            self._findings.fault("unknown-tag" if is_unknown else "undecodable", text, entry.index)
        elif entry.tag not in self._unknown_tags and len(self._unknown_tags) < _MOST_REMEMBERED:
            self._unknown_tags.add(entry.tag)
            text = f"a newer peer, or a mistyped tag: {text.removeprefix('Message: ')}"
            self._findings.remark("unknown-tag", text, entry.index)
        # A readable tag still tells which call this is, or answers.
        step = self._control_step(entry.tag) if in_conversation else None
        if step is not None and tag_text(entry.tag) == entry.tag:
            step(entry)
