"""The native core against the reference: the same values, bytes and errors."""

import array
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ts_wire import DecodeError, EncodeError, Limits, Wire
from ts_wire.codec import backends, payloads, reference
from ts_wire.codec.json_form import to_json
from ts_wire.codec.limits import DEFAULT_LIMITS

# Defaults fill a short array in, so a message can grow past the limits that it was read under.
_ROOMY = Limits(max_depth=256)


@dataclass(frozen=True)
class Refusal:
    kind: type
    text: str
    path: str  # as text, since a key may be NaN
    offset: int | None


def attempt(
    allowed: type[Exception], function: Callable[..., Any], *given: Any, **named: Any
) -> Any:
    """Return the function's result, or the Refusal for an allowed error. Any other escapes."""
    try:
        return function(*given, **named)
    except allowed as error:
        assert isinstance(error, (DecodeError, EncodeError))
        return Refusal(type(error), str(error), repr(error.path), error.offset)


def each_kernel() -> Iterator[str]:
    """Put each pair of kernels that this CPU runs to use in turn, or just those that are forced."""
    core: Any = backends.active
    if core is reference or os.environ.get("TS_WIRE_KERNELS"):
        yield "as chosen"
        return
    chosen = core.kernels_in_use()
    try:
        for name in core.kernel_names():
            core.use_kernels(name)
            yield name
    finally:
        core.use_kernels(chosen)


def exact_buffer(frame: bytes) -> "array.array[int]":
    """A bytes object ends in a spare zero, which would hide a read of one byte too many."""
    buffer = array.array("B", [0]) * len(frame)
    memoryview(buffer)[:] = frame
    return buffer


def check_decode(
    cls: type[Wire],
    frames: Sequence[Any],
    limits: Limits = DEFAULT_LIMITS,
    token_arrays: bool = False,
) -> Any:
    """Decode through the public method, and return the value or Refusal that both agree on."""
    node = cls.__wire__.node
    ours = attempt(
        DecodeError, cls.decode_frames, list(frames), limits=limits, token_arrays=token_arrays
    )
    theirs = attempt(
        DecodeError, payloads.decode_frames, reference, node, frames, limits, token_arrays
    )
    # A repr tells 1 from 1.0 and True, and lets NaN equal itself; the JSON form has tensors' bytes.
    assert repr(ours) == repr(theirs)
    if not isinstance(ours, Refusal):
        assert to_json(ours) == to_json(theirs)
    return ours


def check_encode(message: Wire, limits: Limits = DEFAULT_LIMITS) -> Any:
    """Encode both ways, and return the frames or Refusal that both back ends agree on."""
    node = message.__wire__.node
    inline = attempt(EncodeError, message.encode, limits=limits)
    assert inline == attempt(EncodeError, reference.encode, node, message, None, limits)
    frames = attempt(EncodeError, message.encode_frames, limits=limits)
    assert frames == attempt(EncodeError, payloads.encode_frames, reference, node, message, limits)
    return frames


def check_round_trip(cls: type[Wire], frames: Sequence[bytes], limits: Limits) -> Any:
    """Like check_decode; and whatever decodes must encode, and do so stably."""
    message = check_decode(cls, frames, limits)
    if not isinstance(message, Refusal):
        check_encode(message, limits)
        written = message.encode_frames(limits=_ROOMY)
        assert cls.decode_frames(written, limits=_ROOMY).encode_frames(limits=_ROOMY) == written
    return message
