"""The terms in which a dialect declares what `ts-wire redact` may keep of its messages."""

from enum import Enum, auto


class Treatment(Enum):
    """A treatment also applies to the items of a list. A value of another type is blanked."""

    BLANK = auto()
    # Counts, sizes, times and settings stay. A list of them stays only where one is declared.
    NUMBER = auto()
    # Sizes stay, in lists too.
    SHAPE = auto()
    # A word of the protocol stays. Any other gets a pseudonym, so that equal names stay equal.
    NAME = auto()
    # As a name, but a short version number stays too.
    VERSION = auto()
    # Hosts and paths are replaced, and ports stay.
    ADDRESS = auto()
    # Ids become 0, unless they are out of every vocabulary's range.
    PROMPT_TOKEN = auto()
    # The distinct stop tokens are numbered from 1.
    STOP_TOKEN = auto()
    # As in a prompt, but a stop token has its number: running past one is a fault.
    OUTPUT_TOKEN = auto()
    # An untyped map whose keys are treated as fields' names. Strings beside it are names.
    FIELDS = auto()
    # A map from names to lists of names.
    LAYOUTS = auto()


# What engines have in common: the handshake, KV events, calls and the usual sampling settings.
SHARED_FIELDS = {
    Treatment.NUMBER: """
        call_id n temperature top_p top_k frequency_penalty presence_penalty repetition_penalty
        logprobs priority timeout ts kv_cache_size_tokens kv_cache_max_concurrency
        """,
    Treatment.SHAPE: "shape shapes",
    Treatment.NAME: """
        session_id instance_id method mode tags type status backend dtype dtypes dtype_names topic
        publisher parallel_config_hash
        """,
    Treatment.VERSION: "weight_version version vllm_version",
    Treatment.ADDRESS: """
        inputs outputs master_address endpoint replay_endpoint dp_stats_address coordinator_input
        coordinator_output frontend_stats_publish_address
        """,
    Treatment.STOP_TOKEN: "stop_token_ids",
    Treatment.FIELDS: "args events kv_events_config parallel_config",
}
SHARED_WORDS = "ok HELLO READY stop length abort error wait keep weights kv_cache nccl zmq null"
