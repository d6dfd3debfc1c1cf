"""What a dialect is, and the part that all share: the handshake, aborts and the exit sentinel.

A dialect is one folder with a subclass of `Dialect`, listed in `recognition.DIALECTS`. It tells its
engine's messages by their bytes, chooses the class to decode each with, and translates the result
into `meanings`. Pairing, findings and display then work as for any other engine.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

from ts_wire.capture.dialects import shapes
from ts_wire.capture.dialects.fields import list_in
from ts_wire.capture.dialects.privacy import Treatment
from ts_wire.capture.dialects.signals import Signal
from ts_wire.capture.message import CapturedMessage, Sender, Socket
from ts_wire.codec import plan
from ts_wire.codec.plan import Node
from ts_wire.errors import DecodeError
from ts_wire.observer import meanings
from ts_wire.observer.meanings import Meaning
from ts_wire.wire import Wire


class SocketRole(NamedTuple):
    """Which socket a message passes, and which end sends it."""

    socket: Socket
    sender: Sender


TO_ENGINE = SocketRole("input", "frontend")
FROM_ENGINE = SocketRole("output", "engine")
PUBLISHED = SocketRole("events", "engine")
# The engine that sent an output: its index, or "connection" if only that tells engines apart.
Origin: TypeAlias = int | Literal["connection"] | None
HANDSHAKE = rb"(?:[\x81-\x8f]|\xde\0.)(?:\xa6status|\xa9addresses|\xadmax_model_len)"
HANDSHAKE_ROLES = {
    "ReadyMessage": SocketRole("handshake", "engine"),
    "HandshakeInitMessage": SocketRole("handshake", "frontend"),
    "EngineCoreReadyResponse": SocketRole("input", "engine"),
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
        SURE_STARTS: A stricter one, to find the next message after a broken one in bare bytes.
        TYPE_BYTES: What each announces.
        TELLING_CLASS: A schema that has this class is of this engine.
        IS_NAMED_IN_JSON: The JSON form of its messages has the key `_dialect`.
        PUBLIC_FIELDS: The names of the fields that redaction treats in each way, between spaces.
        PUBLIC_WORDS: Values that belong to the protocol, and so tell nothing about its user.
        given_classes: A schema's, or None for those that come with ts_wire.
        is_exact: The user vouches for those, so a message that does not fit them is broken.
        tagged: The plan that reads any of its tagged messages.
    """

    name: ClassVar[str]
    STARTS: ClassVar[bytes]
    SURE_STARTS: ClassVar[bytes] = b"(?!)"
    TYPE_BYTES: ClassVar[Mapping[bytes, str]] = {}
    TELLING_CLASS: ClassVar[str]
    IS_NAMED_IN_JSON: ClassVar[bool] = True
    PUBLIC_FIELDS: ClassVar[Mapping[Treatment, str]] = {}
    PUBLIC_WORDS: ClassVar[str] = ""

    def __init__(self, classes: Mapping[str, type[Wire]] | None, is_exact: bool = False) -> None:
        self.given_classes, self.is_exact, self.tagged = classes, is_exact, plan.ANY

    # What a capture's reader asks, before any message is decoded.

    @staticmethod
    def role_of(frames: Sequence[bytes], socket_type: str = "") -> SocketRole | None:
        """Return the socket and sender of a message that looks like this engine's, or None."""
        return None

    @staticmethod
    def origin_of(output: Sequence[bytes]) -> Origin:
        """Return the engine that all outputs of this one's connection come from, if it shows."""
        return None

    @staticmethod
    def is_relayed(frames: Sequence[bytes]) -> bool:
        """Return whether engines send this to a socket of its own, and frontends pass it on."""
        return False

    @staticmethod
    def is_broken(payload: bytes) -> bool:
        """Return whether a payload is surely this engine's, and does not decode."""
        return False

    # Decoding.

    def claims(self, message: CapturedMessage) -> bool:
        """Return whether a message looks like this engine's."""
        return self.role_of(message.frames) is not None

    def is_sure_of(self, payload: bytes) -> bool:
        """Return whether a step of the handshake, which engines share, names this one."""
        return False

    def signal_in(self, message: CapturedMessage) -> Signal | None:
        return None

    def decode_quickly(self, frames: Sequence[bytes]) -> Any:
        """Return the value of a usual message of this engine, or None to take the long way."""
        return None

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

    def outlines(self, tag: str) -> Sequence[type[Wire]]:
        """Return classes that read the essentials of a message that its own class does not fit."""
        return ()

    def is_known_by_tag(self, value: Wire) -> bool:
        """Return whether another run would find this value's class, given its tag."""
        return True

    def objection_to_type_byte(self, type_byte: bytes, tag: str) -> str | None:
        return None

    def advise(self, error: DecodeError, payload: bytes) -> None:
        """Add to an error's text what this engine's user can do about it."""
        return

    # What a decoded message means.

    def expects_unknown_fields(self, value: Wire) -> bool:
        """Return whether the value's class leaves fields out on purpose, which is no news."""
        return False

    def remark_on_unknown_fields(self, value: Wire) -> Flaw | None:
        """Return one remark for the whole capture, if one for each struct would not help."""
        return None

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

    def heading(self, tag: str, value: Any) -> str:
        """Return what the first line of a message's tree says after its name and size."""
        return ""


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


def registration(value: Any) -> Meaning:
    identity = (str(getattr(value, name, None)) for name in ("data_parallel_rank", "instance_id"))
    return meanings.Registration(tuple(identity))


def cache_events(batch: Any, rank_field: str) -> Meaning:
    rank = getattr(batch, rank_field, None)
    names = list(map(_event_name, list_in(batch, "events")))
    return meanings.CacheEvents(names, rank if isinstance(rank, int) else None)


def _event_name(event: object) -> str:
    match event:
        case {"type": str(name)} | [str(name), *_]:
            return name
    return type(event).__name__


_SHARED: dict[str, Translator] = {
    "ReadyMessage": lambda step: meanings.Greeting(getattr(step, "status", None) == "READY"),
    "HandshakeInitMessage": _invitation,
    "EngineCoreReadyResponse": registration,
    "Abort": lambda abort: meanings.Cancellation(abort.rids),
    "EngineDead": lambda _: meanings.Exit(),
}
