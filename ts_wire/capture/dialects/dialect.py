"""What a dialect is, and the part that all share: the handshake, aborts and the exit sentinel.

A dialect is one module with a subclass of `Dialect`, listed in `recognition.DIALECTS`. It tells its
engine's messages by their bytes, chooses the class to decode each with, and translates the result
into `meanings`. Pairing, findings and display then work as for any other engine.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

from ts_wire.capture.dialects import shapes
from ts_wire.capture.dialects.fields import list_in
from ts_wire.capture.message import CapturedMessage, Sender, Socket
from ts_wire.codec.plan import Node
from ts_wire.observer import meanings
from ts_wire.observer.meanings import Meaning
from ts_wire.wire import Wire

Role: TypeAlias = tuple[Socket, Sender]
TO_ENGINE: Role = "input", "frontend"
FROM_ENGINE: Role = "output", "engine"
HANDSHAKE = rb"(?:[\x81-\x8f]|\xde\0.)(?:\xa6status|\xa9addresses|\xadmax_model_len)"
HANDSHAKE_ROLES: dict[str, Role] = {
    "ReadyMessage": ("handshake", "engine"),
    "HandshakeInitMessage": ("handshake", "frontend"),
    "EngineCoreReadyResponse": ("input", "engine"),
}
_TELLING_KEYS = {
    "HandshakeInitMessage": {"addresses"},
    "ReadyMessage": {"status", "headless", "parallel_config_hash"},
    "EngineCoreReadyResponse": {"max_model_len", "num_gpu_blocks", "vllm_version", "instance_id"},
}


class Flaw(NamedTuple):
    """What is wrong with one message, whatever came before it."""

    rule: str
    text: str
    is_fault: bool = True


Translator: TypeAlias = Callable[[Any], Meaning | None]
Check: TypeAlias = Callable[[Any, CapturedMessage], Sequence[Flaw]]


class Dialect(ABC):
    """One engine's way to speak, with the classes of one of its versions.

    Attributes:
        STARTS: A pattern for the first bytes of its payloads, to find them in a stream or a paste.
        TYPE_BYTES: What each announces.
        TELLING_CLASS: A schema that has this class is of this engine.
    """

    name: ClassVar[str]
    STARTS: ClassVar[bytes]
    TYPE_BYTES: ClassVar[Mapping[bytes, str]]
    TELLING_CLASS: ClassVar[str]

    def __init__(self, classes: Mapping[str, type[Wire]] | None) -> None:
        self.given_classes = classes

    @staticmethod
    @abstractmethod
    def role_of(frames: Sequence[bytes]) -> Role | None:
        """Return the socket and sender of a message that is surely this engine's, or None."""

    @property
    @abstractmethod
    def classes(self) -> Mapping[str, type[Wire]]:
        """The structs, by name."""

    def find(self, tag: str) -> type[Wire] | None:
        return self.classes.get(tag)

    def tag_of(self, cls: type) -> str:
        return cls.tag() if issubclass(cls, Wire) else cls.__name__

    @abstractmethod
    def choose(self, message: CapturedMessage) -> tuple[str, Node] | None:
        """Return the name of a message's type and the plan to read it with, if it has the look."""

    def translator(self, tag: str, cls: type) -> Translator | None:
        """Return what translates the messages of a class. It is asked once for each."""
        return _SHARED.get(tag)

    def check(self, tag: str, cls: type) -> Check | None:
        """Return what finds the flaws of a class's messages. It is asked once for each."""
        return None

    def meaning_of_broken(self, tag: str, payload: bytes) -> Meaning | None:
        """Return what a message that does not decode still means, by its tag."""
        return None

    def summary(self, tag: str, value: Any) -> str | None:
        """Return a message's few words, where its meaning does not give them."""
        return None


def handshake_name(payload: bytes) -> str | None:
    keys = shapes.map_keys(payload)
    return next((name for name, telling in _TELLING_KEYS.items() if keys & telling), None)


def handshake_step(message: CapturedMessage) -> str | None:
    """Name a map by its keys or, if it lacks the telling ones, by where it was sent."""
    by_role = (
        name for name, at in HANDSHAKE_ROLES.items() if at == (message.socket, message.sender)
    )
    return handshake_name(shapes.payload_of(message.frames)) or next(by_role, None)


def _invitation(value: Any) -> Meaning:
    addresses = getattr(value, "addresses", None)
    inputs, outputs = (list(map(str, list_in(addresses, name))) for name in ("inputs", "outputs"))
    return meanings.Invitation(inputs, outputs)


def _registration(value: Any) -> Meaning:
    identity = (str(getattr(value, name, None)) for name in ("data_parallel_rank", "instance_id"))
    return meanings.Registration(tuple(identity))


def _cache_events(value: Any) -> Meaning:
    names = [
        str(event.get("type")) if isinstance(event, dict) else type(event).__name__
        for event in list_in(value, "events")
    ]
    rank = getattr(value, "attn_dp_rank", getattr(value, "data_parallel_rank", None))
    return meanings.CacheEvents(names, rank if isinstance(rank, int) else None)


_SHARED: dict[str, Translator] = {
    "ReadyMessage": lambda _: meanings.Greeting(),
    "HandshakeInitMessage": _invitation,
    "EngineCoreReadyResponse": _registration,
    "Abort": lambda abort: meanings.Cancellation(abort.rids),
    "EngineDead": lambda _: meanings.Exit(),
    "KVEventBatch": _cache_events,
}
