"""Images, video and audio."""

import math
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from ts_wire.messages.bases import Routed
from ts_wire.tensor import arrays, shared_memory
from ts_wire.tensor.dtypes import find_dtype
from ts_wire.tensor.handle import TensorHandle, checked_shape
from ts_wire.wire import Wire


class Modality(IntEnum):
    """What a `MultimodalDataItem` holds."""

    IMAGE = 1
    VIDEO = 2
    AUDIO = 3


@dataclass(slots=True, kw_only=True)
class ShmTensorHandle(Wire, layout="map"):
    """A tensor in a POSIX shared-memory segment. Decoding one never opens the segment.

    The producer publishes it and leaves it. A consumer unlinks it once every reader has attached.
    """

    shm_name: str
    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def publish(cls, tensor: Any) -> "ShmTensorHandle":
        """Copy a `TensorHandle`, NumPy array or torch tensor into a new segment.

        Raises:
            TensorError: It is no tensor, or there is no room for the segment.
        """
        handle = TensorHandle.from_array(tensor)
        dtype = find_dtype(handle.dtype)
        name = shared_memory.create_segment(arrays.little_endian_bytes(dtype, handle.data))
        return cls(shm_name=name, shape=handle.shape, dtype=dtype.torch_name)

    def attach(self) -> TensorHandle:
        """Map the segment, without a copy. The result stays valid after `unlink`.

        Writing to it changes neither the segment nor what other readers see.

        Raises:
            TensorError: The segment is missing, or shorter than the tensor.
        """
        dtype, shape = arrays.dtype_name(self.dtype) or self.dtype, checked_shape(self.shape)
        size = math.prod(shape) * find_dtype(dtype).itemsize
        return TensorHandle(dtype, shape, shared_memory.map_segment(self.shm_name, size))

    def unlink(self) -> None:
        """Remove the segment's name. It is no error if another reader did so first."""
        shared_memory.unlink_segment(self.shm_name)


@dataclass(slots=True, kw_only=True)
class MultimodalDataItem(Wire):
    """One image, video or audio clip.

    Attributes:
        hash: Identifies the content for caching.
        offsets: The spans of the prompt that the item fills.
        feature: The preprocessed input, unless `feature_shm` names shared memory that holds it.
    """

    modality: Modality
    hash: int | None = None
    pad_value: int | None = None
    offsets: list[tuple[int, int]] | None = None
    feature: TensorHandle | None = None
    feature_shm: ShmTensorHandle | None = None
    model_specific_data: dict[str, TensorHandle] = field(default_factory=dict)
    encoded: TensorHandle | None = None
    encoded_deepstack: TensorHandle | None = None
    encode_handshake: dict[Any, Any] | None = None


@dataclass(slots=True, kw_only=True)
class MultimodalInputs(Wire):
    """The images, video and audio of a request, and their rotary positions."""

    mm_items: list[MultimodalDataItem]
    im_token_id: int | None = None
    video_token_id: int | None = None
    mrope_positions: TensorHandle | None = None
    mrope_position_delta: TensorHandle | None = None
    mrope_position_delta_scalar: int | None = None
    mrope_position_delta_repeated_cache: TensorHandle | None = None


@dataclass(slots=True, kw_only=True)
class EncodeRequest(Routed):
    """Asks an encode worker to embed `items` and hand them to the bootstrap address."""

    request_id: str
    bootstrap_host: str
    bootstrap_port: int
    bootstrap_room: int
    items: list[MultimodalDataItem]
