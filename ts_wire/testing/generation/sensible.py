"""Values that a peer could have meant: equal columns, matching shapes, parameters in range."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import ts_wire
from ts_wire.codec.formats import Format
from ts_wire.codec.plan import Field, Kind, Node, Struct
from ts_wire.messages.calls import GATEWAY_REPLY_LAYOUT
from ts_wire.messages.catalog import STRUCTS
from ts_wire.testing.generation.choices import Choices
from ts_wire.testing.generation.values import FLOAT_DTYPES, PlainValues, can_make, plain_name


def _one_of(*options: Any) -> Callable[[Choices], Any]:
    return lambda choices: choices.pick(options)


def _positive(choices: Choices) -> int:
    return choices.integer(1, 4096)


def _token_ids(choices: Choices) -> list[int]:
    return [choices.integer(0, 150_000) for _ in range(choices.integer(1, 16))]


# What the protocol's fields of these names hold; for a column, what each entry holds.
_ENTRIES: dict[str, Callable[[Choices], Any]] = {
    "dtype_names": _one_of(*FLOAT_DTYPES),
    "shapes": lambda choices: [_positive(choices), *choices.several(_positive, 2)],
}
_FIELDS: dict[str, Callable[[Choices], Any]] = {
    **dict.fromkeys(("master_port", "bootstrap_port"), lambda choices: 1023 + _positive(choices)),
    **dict.fromkeys(("max_model_len", "num_gpu_blocks", "prefix_granularity"), _positive),
    **dict.fromkeys(("master_address", "bootstrap_host"), _one_of("192.0.2.1", "192.0.2.2")),
    **dict.fromkeys(("validation_error", "kv_events_config", "session_params"), _one_of(None)),
    **dict.fromkeys(("rank_offset", "data_parallel_size"), _one_of(1)),
    **dict.fromkeys(("data_parallel_rank", "engine_index", "top_logprobs_num"), _one_of(0)),
    "rid": plain_name,
    "input_ids": _token_ids,
    "world_size": _one_of(2, 4, 8),
    "dtype": _one_of(*FLOAT_DTYPES),
    "status": _one_of("HELLO", "READY"),
    "logprob_start_len": _one_of(-1),
    "tags": lambda choices: choices.pick(
        [None, ["weights"], ["kv_cache"], ["weights", "kv_cache"]]
    ),
    "sampling_params": lambda choices: _sampling(choices),
}


def _sampling(choices: Choices) -> ts_wire.SamplingParams:
    return ts_wire.SamplingParams(
        max_new_tokens=choices.integer(1, 64),
        temperature=choices.integer(0, 20) / 10,
        top_p=choices.integer(1, 10) / 10,
        top_k=choices.pick((-1, 1, 40)),
        stop_token_ids=choices.pick((None, _token_ids(choices))),
    )


class SensibleValues(PlainValues):
    """A struct's lists are taken for columns, so they all get one length."""

    def instance(
        self, choices: Choices, struct: Struct, given: Mapping[str, Any], depth: int = 0
    ) -> Any:
        is_ours = STRUCTS.get(struct.tag) is struct.cls
        if struct.cls is ts_wire.SamplingParams:
            made = _sampling(choices)
            values = {field.attribute: getattr(made, field.attribute) for field in struct.fields}
        else:
            values = self._fields(choices, struct, given, depth, is_ours)
        if is_ours:
            values |= _agreeing(choices, struct, values | dict(given))
        return self.built(choices, struct, values, given, depth)

    def _fields(
        self, choices: Choices, struct: Struct, given: Mapping[str, Any], depth: int, is_ours: bool
    ) -> dict[str, Any]:
        lengths = [len(value) for value in given.values() if isinstance(value, list)]
        rows = lengths[0] if lengths else choices.integer(1, 4) if depth < 4 else 0
        values = {}
        for field in (each for each in struct.fields if each.attribute not in given):
            column = _column_of(field)
            if is_ours and field.name in _FIELDS:
                values[field.attribute] = _FIELDS[field.name](choices)
            elif column is None:
                values[field.attribute] = self.field(choices, struct, field, depth + 1)
            else:
                entry = _ENTRIES.get(field.name) if is_ours else None
                entry = entry or partial(self.make, node=column, depth=depth + 2)
                values[field.attribute] = [entry(choices) for _ in range(rows)]
        return values


def _column_of(field: Field) -> Node | None:
    """Return the type of a column's entries, or None if the field is no list of any length."""
    member = field.node.by_format.get(Format.ARRAY)
    if member is None or member.kind is not Kind.LIST or member.constraints is not None:
        return None
    return member.items[0] if can_make(member.items[0]) else None


def _agreeing(choices: Choices, struct: Struct, values: dict[str, Any]) -> dict[str, Any]:
    """Return new values for the protocol's fields that must agree with others."""
    changes: dict[str, Any] = {}
    for name in ("rids", "names"):
        if values.get(name):
            changes[name] = [f"{each}.{index}" for index, each in enumerate(values[name])]
    for field in struct.fields:
        name, value = field.name, values[field.attribute]
        if name.endswith("_idx"):
            logprobs = values[name.removesuffix("_idx") + "_val"]
            changes[name] = _ids_like(choices, field.node, logprobs)
        elif name == "offsets" and value:
            changes[name] = sorted(tuple(sorted(span)) for span in value)
    if struct.cls is ts_wire.BatchTokenIDOutSlim:
        tokens = values["output_ids"]
        reasons = [choices.pick(("", "stop", "length", "abort")) for _ in tokens]
        changes["finished_reasons"] = reasons
        changes["completion_tokens"] = list(map(len, tokens))
        changes["cached_tokens"] = list(map(min, values["cached_tokens"], values["prompt_tokens"]))
        changes["finish_reason_details"] = [{"type": each} if each else None for each in reasons]
        changes["output_token_logprobs_idx"] = [list(row) for row in tokens]
        changes["output_token_logprobs_val"] = [[-0.5] * len(row) for row in tokens]
    elif struct.cls is ts_wire.EngineCoreReadyResponse:
        layout = list(GATEWAY_REPLY_LAYOUT)
        changes["positional_layouts"] = {ts_wire.ControlReplySlim.tag(): layout}
        changes["capabilities"] = None
    return changes


def _ids_like(choices: Choices, node: Node, logprobs: Any) -> Any:
    """Return token ids in the shape of a column of log probabilities."""
    as_list = node.by_format.get(Format.ARRAY)
    if isinstance(logprobs, list) and as_list is not None:
        return [_ids_like(choices, as_list.items[0], each) for each in logprobs]
    return (
        None if logprobs is None and Format.NIL in node.by_format else choices.integer(0, 150_000)
    )
