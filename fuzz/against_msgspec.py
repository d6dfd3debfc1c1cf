"""`ts_wire.msgpack` against `msgspec.msgpack`, on types from `declarations.py`.

They must agree but for the differences that docs/msgspec.md lists. A fuzz target's input is two
bytes that pick the type and the options, and then the payload.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from random import Random
from typing import Any

import msgspec

from fuzz.declarations import Custom, Declared, Declarer, dec_hook, enc_hook
from fuzz.differential import exact_buffer
from ts_wire import DecodeError, EncodeError, LimitError, Limits, msgpack
from ts_wire.codec import payloads, plan, reference
from ts_wire.codec.annotations import node_of
from ts_wire.codec.limits import DEFAULT_LIMITS
from ts_wire.codec.options import DecodeOptions, EncodeOptions

_TYPES = 256
_TIGHT_LIMITS = [Limits(max_depth=2), Limits(max_depth=3), Limits(max_values=6)]


def spelled(value: Any) -> Any:
    """Return a value in a form that tells 1 from 1.0 and True, and in which NaN equals itself."""
    cls = type(value)
    if isinstance(value, msgspec.Struct):
        return cls, spelled(msgspec.structs.astuple(value))
    if dataclasses.is_dataclass(value):
        return cls, [spelled(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, (list, tuple, dict)):
        return cls, list(map(spelled, value.items() if isinstance(value, dict) else value))
    if isinstance(value, (set, frozenset)):
        return cls, sorted(repr(spelled(item)) for item in value)
    if cls is msgpack.Ext:
        return cls, value.code, spelled(value.data)
    if cls in (memoryview, msgspec.Raw):
        return cls, bytes(value)
    return cls, spelled(value.content) if cls is Custom else repr(value)


def outcome(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        return error


def _ext_hook(code: int, data: memoryview) -> Any:
    return code, bytes(data)


class Readers:
    """Both decoders of one type."""

    def __init__(self, annotation: Any, strict: bool = True, has_hooks: bool = True) -> None:
        self.hooks: Any = {"dec_hook": dec_hook, "ext_hook": _ext_hook} if has_hooks else {}
        self.ours = msgpack.Decoder(annotation, strict=strict, **self.hooks)
        self.theirs = msgspec.msgpack.Decoder(annotation, strict=strict, **self.hooks)

    def compare(self, data: Any) -> Any:
        """Return our value or error, once it is known to match msgspec's."""
        ours, theirs = outcome(self.ours.decode, data), outcome(self.theirs.decode, data)
        if isinstance(ours, LimitError):
            return ours
        if not isinstance(theirs, Exception):
            assert spelled(ours) == spelled(theirs), (ours, theirs)
        elif isinstance(ours, Exception):
            assert isinstance(ours, DecodeError), ours
            assert isinstance(ours, msgspec.DecodeError), ours
            # Of bytes that are both ill-typed and malformed, either fault may be named.
            if not isinstance(ours, type(theirs)) or isinstance(ours, msgspec.ValidationError):
                is_well_formed = not isinstance(outcome(msgspec.msgpack.decode, data), Exception)
                assert isinstance(ours, type(theirs)) or not is_well_formed, (ours, theirs)
        else:
            # In a key, msgspec reads an array of over 16 items as if it were in no key.
            assert "hashable" in str(theirs), (ours, theirs)
            assert any(byte in bytes(data) for byte in b"\xdc\xdd"), (ours, theirs)
        return ours


def compare_encoding(value: Any, **options: Any) -> bytes | None:
    """Return the bytes that both write, or None if both refuse the value."""
    ours = outcome(msgpack.Encoder(enc_hook=enc_hook, **options).encode, value)
    theirs = outcome(msgspec.msgpack.Encoder(enc_hook=enc_hook, **options).encode, value)
    if isinstance(theirs, Exception):
        assert isinstance(ours, type(theirs)), (ours, theirs)
        return None
    assert ours == theirs
    return bytes(theirs)


def compare_checking(declarer: Declarer, struct: Any, data: bytes, order: Any = None) -> None:
    """`check` must refuse a struct if its peer does, and only if the peer refuses one inside it."""

    def is_refused(instance: Any) -> bool:
        written = outcome(msgspec.msgpack.Encoder(enc_hook=enc_hook).encode, instance)
        reader = msgspec.msgpack.Decoder(type(instance), dec_hook=dec_hook)
        return isinstance(outcome(reader.decode, written), Exception)

    checked = outcome(msgpack.Encoder(enc_hook=enc_hook, check=True, order=order).encode, struct)
    if isinstance(checked, EncodeError):
        assert any(map(is_refused, declarer.instances)), checked
    else:
        assert checked == data
        assert not is_refused(struct)


def damaged(rng: Random, data: bytes) -> bytes:
    result = bytearray(data)
    for _ in range(rng.randrange(1, 3)):
        at = rng.randrange(len(result) + 1)
        new = rng.choice([b"", bytes([rng.randrange(256)]), b"\xc0", b"\x01", b"\xa11", b"\x90"])
        result[at : at + rng.choice([0, 1, 1, 1, 2])] = new
    return bytes(result)


def compare_everything(rng: Random) -> None:
    """Make up a type, and hold both codecs to each other on values and on damaged bytes."""
    declarer = Declarer(rng)
    is_struct = rng.random() < 0.6
    declared = (
        rng.choice([declarer.struct, declarer.dataclass])(2) if is_struct else declarer.any_type()
    )
    readers = Readers(declared.annotation, rng.random() < 0.7, rng.random() < 0.8)
    options = {
        "order": rng.choice([None, None, None, "deterministic", "sorted"]),
        "uuid_format": rng.choice(["canonical", "hex", "bytes"]),
        "decimal_format": rng.choice(["string", "number", str]),
    }
    for declarer.stray_share in 0.0, 0.05, 0.3:
        value = declared.make(rng)
        if (data := compare_encoding(value, **options)) is None:
            continue
        for payload in data, damaged(rng, data), damaged(rng, data):
            readers.compare(payload)
        if is_struct and (data := compare_encoding(value, order=options["order"])):
            compare_checking(declarer, value, data, options["order"])


@functools.cache
def _declared(number: int) -> Declared:
    declarer = Declarer(Random(number))
    return declarer.struct(2) if number % 2 else declarer.any_type()


@functools.cache
def _readers(number: int, options: int) -> Readers:
    return Readers(_declared(number).annotation, strict=options != 1, has_hooks=options != 2)


def drop_in(data: bytes) -> None:
    """The native core against msgspec: on the input, and on writing what that gives."""
    number, options = data[:2].ljust(2, b"\0")
    value = _readers(number, options % 4).compare(exact_buffer(data[2:]))
    if not isinstance(value, Exception) and (written := compare_encoding(value)) is not None:
        with contextlib.suppress(EncodeError):
            assert msgpack.encode(value, enc_hook=enc_hook, check=True) == written


def relay(data: bytes) -> None:
    """Read a target's input and write it again, through ts_wire alone."""
    with contextlib.suppress(DecodeError, EncodeError):
        value = _readers(data[0], data[1] % 4).ours.decode(data[2:])
        for check in False, True:
            msgpack.encode(value, enc_hook=enc_hook, check=check)


def drop_in_backends(data: bytes) -> None:
    """The native core against the reference: the same values, bytes and errors, at limits too."""
    number, options = data[:2].ljust(2, b"\0")
    readers = _readers(number, options % 4)
    kind, strict = readers.ours.type, readers.ours.strict
    node, hooks = (
        node_of(kind, plan.MSGSPEC if strict else plan.LAX),
        DecodeOptions(**readers.hooks),
    )
    for limits in DEFAULT_LIMITS, _TIGHT_LIMITS[sum(data) % len(_TIGHT_LIMITS)]:
        decoder = msgpack.Decoder(kind, strict=strict, limits=limits, **readers.hooks)
        ours = outcome(decoder.decode, data[2:])
        theirs = outcome(
            payloads.decode_payload, reference, node, data[2:], None, limits, False, hooks
        )
        assert spelled(ours) == spelled(theirs)
        if limits is DEFAULT_LIMITS:
            value = ours
        if not isinstance(value, Exception):
            ours = outcome(msgpack.Encoder(enc_hook=enc_hook, limits=limits).encode, value)
            theirs = outcome(
                reference.encode, plan.ANY, value, None, limits, EncodeOptions(enc_hook)
            )
            assert spelled(ours) == spelled(theirs)


def drop_in_seeds() -> Iterator[bytes]:
    rng, encoder = Random(0), msgspec.msgpack.Encoder(enc_hook=enc_hook)
    for number in range(_TYPES):
        data = outcome(encoder.encode, _declared(number).make(rng))
        if isinstance(data, bytes) and len(data) < 1200:
            yield bytes([number, rng.randrange(4)]) + data
