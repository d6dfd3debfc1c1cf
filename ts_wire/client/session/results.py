"""What all engines together said about one operation."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Generic, TypeVar, final

from ts_wire.codec.json_form import to_json
from ts_wire.messages.calls import ControlReplySlim
from ts_wire.messages.control_families import ControlOutput
from ts_wire.messages.conventions import Outcome
from ts_wire.text import quoted

AnyReply_co = TypeVar("AnyReply_co", bound=ControlOutput | ControlReplySlim, covariant=True)

VERSION_METHOD = "get_weight_version"
NO_VERSION = "it reports no weight version"
_VALUES_SHOWN = 8
_NOT_ANSWERS = {"message", *(each.name for each in fields(ControlOutput))}


@final
@dataclass(slots=True)
class CallResult(Generic[AnyReply_co]):
    """What all engines said about one operation.

    Attributes:
        success: Whether every engine carried it out.
        message: Each distinct message once, joined by " | ", those of refusals first.
        replies: One for each engine. Tagged replies name no rank and are in order of arrival;
            those of a call by name are in order of `engine_index`.
        engines: Who sent each reply: an index, a worker's name, or None if the wire does not say.
        disagreement: How the answers to a query differ, or "" if they do not.
        unverified: For a weight swap, why it could not be verified, or "" if it was.
    """

    success: bool
    message: str
    replies: Sequence[AnyReply_co]
    engines: Sequence[int | str | None] = field(default=(), compare=False)
    disagreement: str = field(default="", compare=False)
    unverified: str = field(default="", compare=False)

    def __bool__(self) -> bool:
        return self.success


def result_of(
    replies: Sequence[AnyReply_co],
    engines: Sequence[int | str | None] | None = None,
    answers: Sequence[ControlOutput] = (),
) -> CallResult[AnyReply_co]:
    """`answers` are the tagged replies, if `replies` were made from such."""
    if len(replies) == 1:
        success, message = replies[0].outcome()
        return CallResult(success, message, replies, engines or [None])
    outcomes = sorted([reply.outcome() for reply in replies])
    success = not outcomes or outcomes[0].success
    disagreement = _disagreement(answers or replies) if success else ""
    messages = dict.fromkeys([disagreement, *[message for _, message in outcomes]])
    message = " | ".join(filter(None, messages))
    return CallResult(success, message, replies, engines or [None] * len(replies), disagreement)


def as_named_reply(reply: ControlOutput, engine: int) -> ControlReplySlim:
    """Return a tagged reply as that of a call by name. A query's answer is JSON in its message."""
    success, message = reply.outcome()
    if not message and (names := _answer_fields(reply)):
        data = to_json(reply.decode(reply.encode()))
        message = json.dumps({name: data[name] for name in names})
    return ControlReplySlim(
        call_id=0, success=success, message=message or None, engine_index=engine
    )


def as_tagged_reply(outcome: Outcome, reply_type: type[ControlOutput]) -> Any:
    """Return what an engine said by name, or over HTTP, as the operation's own reply."""
    # A refusal fills in the fields that only the tagged reply has.
    reply: Any = reply_type.refusal(outcome.message)
    reply.success = outcome.success
    return reply


def version_reply(state: Any, loaded: str | None, engine: int) -> ControlReplySlim:
    """Answer `get_weight_version` from an engine's internal state, or else from what it loaded.

    The message is None for weights that have no version. If neither source knows, it is a refusal.
    """
    is_reported = isinstance(state, dict) and "weight_version" in state
    version = state["weight_version"] if is_reported else loaded
    is_known = is_reported or loaded is not None
    message = (None if version is None else str(version)) if is_known else NO_VERSION
    return ControlReplySlim(call_id=0, success=is_known, message=message, engine_index=engine)


def note_versions(result: CallResult[Any]) -> None:
    """Give a result of `get_weight_version` its `disagreement`."""
    versions = list(dict.fromkeys(reply.message for reply in result.replies))
    if result.success and len(versions) > 1:
        shown = ", ".join(map(quoted, versions[:_VALUES_SHOWN]))
        result.message = result.disagreement = f"the workers disagree on weight_version ({shown})"


def _answer_fields(reply: ControlOutput | ControlReplySlim) -> list[str]:
    """A query's reply has no `success`: its fields are the answer."""
    if hasattr(reply, "success"):
        return []
    return [each.name for each in fields(reply) if each.name not in _NOT_ANSWERS]


def _disagreement(replies: Sequence[ControlOutput | ControlReplySlim]) -> str:
    differences = []
    for name in _answer_fields(replies[0]) if len(replies) > 1 else ():
        values = [getattr(reply, name) for reply in replies]
        if values.count(values[0]) < len(values):
            differences.append(name + _listed(values))
    return f"the ranks disagree on {' and '.join(differences)}" if differences else ""


def _listed(values: Sequence[object]) -> str:
    if not all(isinstance(value, (int, float, str)) for value in values):
        return ""
    rest = ", ..." if len(values) > _VALUES_SHOWN else ""
    return f" ({', '.join(map(quoted, values[:_VALUES_SHOWN]))}{rest})"
