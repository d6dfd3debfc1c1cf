"""Whole payloads and multipart messages, on top of either back end."""

from collections.abc import Sequence
from typing import Any, Protocol

from ts_wire.buffers import Buffer, byte_view
from ts_wire.codec import faults
from ts_wire.codec.declaration import declaration_of
from ts_wire.codec.frame_table import FrameReader, FrameWriter
from ts_wire.codec.limits import Limits
from ts_wire.codec.options import DecodeOptions, EncodeOptions
from ts_wire.codec.plan import UNKNOWN_FIELDS, Node
from ts_wire.codec.tables import RowPlan
from ts_wire.codec.values import UnknownFields
from ts_wire.errors import DecodeError, EncodeError
from ts_wire.text import counted


class Backend(Protocol):
    def encode(
        self,
        node: Node,
        value: object,
        frames: FrameWriter | None,
        limits: Limits,
        options: EncodeOptions | None = None,
        into: tuple[bytearray, int] | None = None,
    ) -> bytes: ...

    def decode(
        self,
        node: Node,
        data: memoryview,
        start: int,
        frames: FrameReader | None,
        limits: Limits,
        token_arrays: bool = False,
        options: DecodeOptions | None = None,
    ) -> tuple[Any, int]: ...

    def exceeds_memory(self, data: memoryview, start: int, limits: Limits) -> bool: ...

    def are_below(self, values: object, bound: int) -> bool: ...

    def split_columns(self, plan: RowPlan, columns: Sequence[Any]) -> list[Any] | None: ...

    def join_rows(self, plan: RowPlan, rows: Sequence[Any]) -> dict[str, list[Any]]: ...


def encode_frames(
    backend: Backend, node: Node, value: object, limits: Limits
) -> list[bytes | memoryview]:
    writer = FrameWriter()
    payload = backend.encode(node, value, writer, limits)
    return finish_frames(backend, node, value, limits, writer, payload)


def finish_frames(
    backend: Backend, node: Node, value: object, limits: Limits, writer: FrameWriter, payload: bytes
) -> list[bytes | memoryview]:
    if writer.has_collision:
        # Now that the kept frames are known, tensors are numbered around them.
        writer = FrameWriter(writer.kept)
        payload = backend.encode(node, value, writer, limits)
        if writer.has_collision:
            raise faults.placed(EncodeError, [node.name], str(faults.changed()))
    return [payload, *writer.frames()]


def input_view(name: str, data: Buffer, as_msgspec: bool = False) -> memoryview:
    try:
        return byte_view(data)
    except TypeError as error:
        fault = faults.Fault(str(error), like=TypeError)
        error_type = faults.error_class(DecodeError, fault, as_msgspec)
        raise faults.placed(error_type, [name], str(error)) from None


def check_frames(name: str, frames: Sequence[Buffer]) -> None:
    if isinstance(frames, (str, bytes, bytearray, memoryview)) or not isinstance(frames, Sequence):
        got = type(frames).__name__
        raise faults.placed(DecodeError, [name], f"expected a list of frames, got {got}")
    if not frames:
        raise faults.placed(DecodeError, [name], "expected a list of frames, got an empty one")


def decode_payload(
    backend: Backend,
    node: Node,
    data: Buffer,
    frames: FrameReader | None,
    limits: Limits,
    token_arrays: bool = False,
    options: DecodeOptions | None = None,
) -> Any:
    as_msgspec = options is not None
    view = input_view(node.name, data, as_msgspec)
    if len(view) > limits.max_bytes:
        raise faults.placed_in_input(faults.too_large(limits), [node.name], view, 0, as_msgspec)
    value, end = backend.decode(node, view, 0, frames, limits, token_arrays, options)
    if end != len(view):
        raise trailing_bytes_error(node, value, view, end, as_msgspec)
    return value


def trailing_bytes_error(
    node: Node, value: object, data: memoryview, end: int, as_msgspec: bool
) -> DecodeError:
    declaration = declaration_of(type(value))
    name = node.name if declaration is None else declaration.tag
    fault = faults.trailing_bytes(len(data) - end)
    return faults.placed_in_input(fault, [name], data, end, as_msgspec)


def decode_frames(
    backend: Backend,
    node: Node,
    frames: Sequence[Buffer],
    limits: Limits,
    token_arrays: bool = False,
) -> Any:
    check_frames(node.name, frames)
    views = [input_view(node.name, frame) for frame in frames]
    reader = FrameReader(views) if len(views) > 1 else None
    value = decode_payload(backend, node, views[0], reader, limits, token_arrays)
    unclaimed = [] if reader is None else reader.unclaimed()
    if unclaimed:
        if declaration_of(type(value)) is None:
            reason = f"{counted(len(unclaimed), 'surplus frame')} after the payload"
            raise faults.placed(DecodeError, [node.name], reason)
        if value.unknown_fields is None:
            object.__setattr__(value, UNKNOWN_FIELDS, UnknownFields())  # it may be frozen
        value.unknown_fields.frames = unclaimed
    return value
