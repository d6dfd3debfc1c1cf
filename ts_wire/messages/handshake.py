"""The gateway link's handshake and registration."""

from dataclasses import dataclass, field
from typing import Any

from ts_wire.wire import Wire


@dataclass(slots=True, kw_only=True)
class ReadyMessage(Wire, layout="map"):
    """An engine's steps in the handshake: `status` is `HELLO`, and later `READY`."""

    status: str | None = None
    local: bool | None = None
    headless: bool | None = None
    parallel_config_hash: str | None = None


@dataclass(slots=True, kw_only=True)
class HandshakeAddresses(Wire, layout="map"):
    """The frontend's sockets. An engine uses the first input and the first output."""

    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    coordinator_input: str | None = None
    coordinator_output: str | None = None
    frontend_stats_publish_address: str | None = None


@dataclass(slots=True, kw_only=True)
class HandshakeInitMessage(Wire, layout="map"):
    """The frontend's answer to `HELLO`: where the engine is to connect."""

    addresses: HandshakeAddresses
    parallel_config: dict[Any, Any] = field(default_factory=dict)


@dataclass(slots=True, kw_only=True)
class WireCapabilities(Wire, layout="map"):
    """What a revision 1 engine understands. Without it, control and encode requests are dropped."""

    wire_revision: int = 0
    request_types: list[str] = field(default_factory=list)
    output_columns: list[str] = field(default_factory=list)
    finish_detail_keys: list[str] = field(default_factory=list)
    max_top_logprobs: int = 0


@dataclass(slots=True, kw_only=True)
class EngineCoreReadyResponse(Wire, layout="map"):
    """An engine's registration: its limits and parallel layout, sent first on the input socket.

    Attributes:
        capabilities: What a revision 1 engine takes and sends.
        positional_layouts: Field names by struct. The gateway sends calls only if
            `ControlReplySlim` is listed.
    """

    max_model_len: int = 0
    num_gpu_blocks: int = 0
    prefix_granularity: int = 0
    dp_stats_address: str | None = None
    dtype: str = "bfloat16"
    multimodal_encoder_dtype: str | None = None
    vllm_version: str = ""
    world_size: int = 1
    data_parallel_size: int = 1
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    decode_context_parallel_size: int = 1
    data_parallel_rank: int = 0
    max_num_seqs: int = 0
    max_num_batched_tokens: int = 0
    instance_id: str = ""
    kv_cache_size_tokens: int | None = None
    kv_cache_max_concurrency: float | None = None
    kv_events_config: dict[Any, Any] | None = None
    capabilities: WireCapabilities | None = None
    positional_layouts: dict[str, list[str]] = field(default_factory=dict)
