"""What may stay of each field, by its name. Whatever is not listed here is blanked.

So a field that a message gains, or that another engine has, is safe until somebody lists it.
"""

import functools
import re
from enum import Enum, auto

from ts_wire.capture.dialects.decoding import Catalog
from ts_wire.capture.dialects.fields import fields_of
from ts_wire.messages.control_families import ControlRequest
from ts_wire.rules.requests import TORCH_DTYPES
from ts_wire.tensor.dtypes import DTYPES


class Treatment(Enum):
    """A treatment also applies to the items of a list. A value of another type is blanked."""

    BLANK = auto()
    # Counts, sizes, times and settings stay.
    NUMBER = auto()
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


_FIELDS_BY_TREATMENT = {
    Treatment.NUMBER: """
        call_id n temperature top_p top_k frequency_penalty presence_penalty repetition_penalty
        logprobs prompt_logprobs top_logprobs_num stream_interval thinking_budget priority timeout
        prompt_tokens completion_tokens cached_tokens spec_verify_ct accept_draft_tokens length
        shape shapes rank_offset prefix_granularity wire_revision sequence valid_for_ms status_code
        ts timestamp step_counter wave current_wave start_wave wave_complete start_step
        kv_cache_usage kv_cache_size_tokens kv_cache_max_concurrency requests queries hits
        """,
    Treatment.NAME: """
        rid rids request_id external_req_id finished_requests session_id instance_id epoch method
        mode tags type status group_name backend load_format activities dtype dtypes dtype_names
        multimodal_encoder_dtype request_types output_columns finish_detail_keys err_type topic
        publisher medium parallel_config_hash
        """,
    Treatment.VERSION: "weight_version version vllm_version",
    Treatment.ADDRESS: """
        inputs outputs master_address bootstrap_host endpoint replay_endpoint dp_stats_address
        coordinator_input coordinator_output frontend_stats_publish_address
        """,
    Treatment.PROMPT_TOKEN: "input_ids prompt_token_ids",
    Treatment.STOP_TOKEN: "stop_token_ids _all_stop_token_ids _stop_token_ids_set _eos_token_id",
    Treatment.OUTPUT_TOKEN: """
        output_ids new_token_ids output_token_logprobs_idx matched stop_reason
        """,
    Treatment.FIELDS: """
        args events finished_reasons finish_reason_details kv_events_config parallel_config
        """,
    Treatment.LAYOUTS: "positional_layouts",
}
_TREATMENTS = {
    name: treatment for treatment, names in _FIELDS_BY_TREATMENT.items() for name in names.split()
}
_COUNT = re.compile(r"(num|max|min)_\w+|\w+_(size|rank|index|len|port|pages|time)")
_WORDS = """
    ok HELLO READY stop length abort error wait keep weights kv_cache nccl cuda_graph scheduling
    gloo add control encode zmq null CPU GPU MEM weight_update_group
    """
_VLLM_METHODS = """
    get_supported_tasks profile reset_mm_cache reset_prefix_cache reset_encoder_cache sleep wake_up
    pause_scheduler resume_scheduler is_scheduler_paused release_kv_cache_memory is_sleeping
    execute_dummy_batch add_lora remove_lora list_loras pin_lora save_sharded_state collective_rpc
    set_weight_version get_weight_version reinitialize_distributed update_weights reload_weights
    init_weight_transfer_engine start_weight_update finish_weight_update
    """


@functools.lru_cache(maxsize=4096)
def treatment_of(name: str) -> Treatment:
    if name in _TREATMENTS:
        return _TREATMENTS[name]
    return Treatment.NUMBER if _COUNT.fullmatch(name) else Treatment.BLANK


def public_words(catalog: Catalog) -> frozenset[str]:
    """Return the words that belong to the protocol, and so tell nothing about its user."""
    words = {*_WORDS.split(), *_VLLM_METHODS.split(), *_TREATMENTS, *DTYPES, *TORCH_DTYPES}
    words |= {f"torch.{name}" for name in TORCH_DTYPES}
    for dialect in catalog.dialects:
        for name, cls in dialect.classes.items():
            words |= {name, *(field.name for field in fields_of(cls))}
    for variant in ControlRequest.__wire__.variants.values():
        words |= {method.name for method in getattr(variant.cls, "__methods__", ())}
    return frozenset(words)
