"""What a scheduler publishes about its KV cache, as `[topic, sequence number, batch]`."""

from dataclasses import dataclass

from ts_wire.wire import Message, Wire


@dataclass(slots=True, kw_only=True)
class BlockStored(Message):
    """Blocks of `block_size` tokens entered the cache.

    Attributes:
        parent_block_hash: The block before the first of them, or None at the start of a prompt.
    """

    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int


@dataclass(slots=True, kw_only=True)
class BlockRemoved(Message):
    """Blocks left the cache."""

    block_hashes: list[int]


@dataclass(slots=True, kw_only=True)
class AllBlocksCleared(Message):
    """The cache was emptied."""


@dataclass(slots=True, kw_only=True)
class KVEventBatch(Wire):
    """The cache events of one step.

    Attributes:
        ts: Unix time in seconds.
        attn_dp_rank: The data-parallel rank whose cache this is.
    """

    ts: float
    events: list[BlockStored | BlockRemoved | AllBlocksCleared]
    attn_dp_rank: int | None = None
