"""The frames that follow a payload, and which index each one has."""

from collections.abc import Sequence
from typing import Any

from ts_wire.codec.faults import Fault
from ts_wire.codec.values import FrameRef
from ts_wire.errors import TensorError
from ts_wire.tensor.handle import TensorHandle
from ts_wire.text import counted

# The engine's threshold: a smaller tensor stays in the payload.
SMALLEST_FRAMED_TENSOR = 256
# Every index below a kept frame's needs a frame, if only an empty one.
_HIGHEST_KEPT_INDEX = 1 << 20


class FrameWriter:
    """Numbers the frames of one message in the order written, around those that must not move."""

    def __init__(self, kept: dict[int, memoryview] | None = None) -> None:
        self.kept = kept or {}
        self._added: dict[int, memoryview] = {}
        self._last_index = 0

    def add(self, data: memoryview) -> int:
        self._last_index += 1
        while self._last_index in self.kept:
            self._last_index += 1
        self._added[self._last_index] = data
        return self._last_index

    @property
    def has_collision(self) -> bool:
        """A kept frame turned up after a tensor had taken its index."""
        return not self.kept.keys().isdisjoint(self._added)

    def frames(self) -> list[memoryview]:
        by_index, empty = self._added | self.kept, memoryview(b"")
        return [by_index.get(index, empty) for index in range(1, max(by_index, default=0) + 1)]


def keep_frame(writer: FrameWriter | None, frame: FrameRef) -> int:
    """Hold a frame at its index, and return that index."""
    index = int(frame)
    if writer is None:
        raise Fault(f"frame {index} came with this value and cannot be inlined: use encode_frames")
    if not 1 <= index <= _HIGHEST_KEPT_INDEX:
        raise Fault(f"a kept frame's index is 1 to {_HIGHEST_KEPT_INDEX:,}")
    holder = writer.kept.setdefault(index, frame.data)
    if holder is not frame.data and holder != frame.data:
        raise Fault(f"two different frames both need index {index}")
    return index


def tensor_data(writer: FrameWriter | None, tensor: TensorHandle) -> memoryview | int:
    """Return a tensor's bytes if they go inline, or else the index of their frame."""
    data = tensor.data
    return data if writer is None or data.nbytes < SMALLEST_FRAMED_TENSOR else writer.add(data)


class FrameReader:
    """Hands out a received message's frames, and remembers which ones the payload names."""

    def __init__(self, frames: Sequence[memoryview]) -> None:
        self._frames = frames
        self._claimed = {0}

    def __len__(self) -> int:
        return len(self._frames)

    def tensor(self, dtype: str, shape: Sequence[int], index: int) -> TensorHandle:
        tensor = TensorHandle(dtype, shape, self._frames[index])
        self._claimed.add(index)
        return tensor

    def link_tensor(self, items: list[Any]) -> None:
        """If an untyped list is a tensor that names a frame, let its index carry that frame."""
        dtype, shape, index = items
        if type(dtype) is str and type(shape) is list and type(index) is int:
            try:
                make_tensor(dtype, shape, index, self)
            except Fault:
                return
            items[2] = FrameRef(index, self._frames[index])

    def unclaimed(self) -> list[FrameRef]:
        frames = enumerate(self._frames)
        return [FrameRef(index, data) for index, data in frames if index not in self._claimed]


def make_tensor(
    dtype: str, shape: Sequence[int], data: memoryview | int, frames: FrameReader | None
) -> TensorHandle:
    try:
        if not isinstance(data, int):
            return TensorHandle(dtype, shape, data)
        if data < 1:
            raise Fault(f"frame index {data} is invalid: tensor frames start at 1")
        if frames is None or data >= len(frames):
            count = 0 if frames is None else len(frames) - 1
            raise Fault(
                f"frame index {data} is past the end: {counted(count, 'frame')} came after "
                "the payload (pass all of a message's frames to decode_frames)"
            )
        return frames.tensor(dtype, shape, data)
    except TensorError as error:
        raise Fault(str(error)) from None
