"""A workload's messages in each rival's form, and the loops that are timed over them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgpack

from benchmarks import baselines
from benchmarks.baselines import DECODER, ENCODER
from benchmarks.timing import Rival
from benchmarks.workloads import Workload
from ts_wire import Message
from ts_wire.wire import use_backend


def encode_ours(messages: list[Any]) -> None:
    for message in messages:
        message.encode()


def encode_msgspec(structs: list[Any], encoder: Any = ENCODER) -> None:
    for struct in structs:
        encoder.encode(struct)


def decode_ours(payloads: list[bytes], family: Any = Message) -> None:
    for payload in payloads:
        family.decode(payload)


def decode_msgspec(payloads: list[bytes], decoder: Any = DECODER) -> None:
    for payload in payloads:
        decoder.decode(payload)


def apply(function: Callable[[Any], object], items: list[Any]) -> None:
    for item in items:
        function(item)


class Pool:
    """One workload in each rival's form, checked to give equal bytes and values.

    Each rival encodes what it decoded itself, as a relay does. The values of such a message lie
    in memory where that rival put them, which matters as much as the encoder's own work.
    """

    def __init__(self, workload: Workload, seed: int, scale: int = 1) -> None:
        self.built: list[Any] = workload.pool(seed, scale)
        self.built_structs = [baselines.as_struct(message) for message in self.built]
        self.payloads = [ENCODER.encode(struct) for struct in self.built_structs]
        self.structs = [DECODER.decode(payload) for payload in self.payloads]
        self.plain = [msgpack.unpackb(payload) for payload in self.payloads]
        assert [msgpack.packb(each) for each in self.plain] == self.payloads
        assert self.structs == self.built_structs
        for backend in ("python", "native"):
            use_backend(backend)
            self.messages: list[Any] = [Message.decode(payload) for payload in self.payloads]
            assert self.messages == self.built
            assert [message.encode() for message in self.messages] == self.payloads

    def rivals(self, operation: str) -> dict[str, Rival]:
        if operation == "encode":
            theirs, ours = (
                partial(encode_msgspec, self.structs),
                partial(encode_ours, self.messages),
            )
            plain = partial(apply, msgpack.Packer().pack, self.plain)
        else:
            theirs, ours = (
                partial(decode_msgspec, self.payloads),
                partial(decode_ours, self.payloads),
            )
            plain = partial(apply, msgpack.unpackb, self.payloads)
        return {"msgspec": Rival(theirs), "native": Rival(ours), "msgpack": Rival(plain)}
