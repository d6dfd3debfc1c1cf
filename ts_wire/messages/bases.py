"""Private families: the fields that many messages start with, and what each socket carries."""

from dataclasses import dataclass

from ts_wire.wire import Message, Wire


@dataclass(slots=True, kw_only=True, eq=False)
class Routed(Message, family=True):
    """A message about one request, or one operation.

    Attributes:
        rid: The request's id. Control operations leave it unset.
        http_worker_ipc: The frontend worker that waits for the answer, where there are several.
    """

    rid: str | list[str] | None = None
    http_worker_ipc: str | None = None


@dataclass(slots=True, kw_only=True, eq=False)
class Batch(Message, family=True):
    """A message whose lists are columns, with one entry for each of `rids`."""

    rids: list[str] | None = None


# Like `Wire`, they allow a subclass to be frozen.
Routed.__dataclass_params__ = Batch.__dataclass_params__ = vars(Wire)["__dataclass_params__"]  # type: ignore[attr-defined]


class TaggedControlRequest(Routed, family=True, tag="ControlRequest"):
    """Control requests, a program's own included."""

    __slots__ = ()


class GatewayOutput(Message, family=True, tag="output"):
    """What an engine sends on the gateway link, a program's own control replies included."""

    __slots__ = ()
