"""The target for a client's reader of batches. An input is payloads with SEPARATOR between them.

A session that scans batches in native code must end up just like one that leaves them to the codec.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import ts_wire
from fuzz.codec_targets import SEPARATOR
from fuzz.link_targets import Port, connected_session
from ts_wire.client.session import submissions
from ts_wire.client.session.groups import StreamGroup
from ts_wire.codec.limits import DEFAULT_LIMITS
from ts_wire.protocol.rows import encode_rows
from ts_wire.transport import InferenceJobBuilder

# Each stream is read in the way that its id says.
RIDS = ("rows", "whole", "late", "steps")
_JOBS = [
    InferenceJobBuilder([1]).with_state(ts_wire.SamplingParams(), rid=rid).build() for rid in RIDS
]
# Each is a way in which a row can differ from the usual one.
_QUIRKS: list[dict[str, Any]] = [
    {},
    {"rid": "nobody's"},
    {"rid": "r\u00f6ws"},
    {"finished_reason": "length"},
    {"finished_reason": "abort", "finish_reason_detail": {"message": "NaN", "code": [1, 2]}},
    {"output_ids": [1 << 31]},
    {"output_ids": [-1]},
    {"output_ids": [7] * 70},
    {"completion_tokens": 0},
    {"prompt_tokens": 1 << 40, "cached_tokens": 300},
    {"output_token_logprobs_val": [-0.5], "output_token_logprobs_idx": [70_000]},
    {"spec_verify_ct": 300, "accept_draft_tokens": 2.5},
    {"input_token_logprobs_val": [None, -2.0], "input_token_logprobs_idx": [4, 5]},
    {"output_top_logprobs_val": [[-1.0]], "output_top_logprobs_idx": [[3]]},
    {"output_top_logprobs_val": [[]], "input_top_logprobs_val": [None]},
]


class _Witness(Port):
    def __init__(self) -> None:
        self.seen: list[str] = []

    def report(self, problem: ts_wire.WireError) -> None:
        self.seen.append(repr(problem))


def batches(data: bytes, limits: ts_wire.Limits = DEFAULT_LIMITS) -> None:
    for is_gateway in True, False:
        scanned, decoded = (
            what_readers_see(data.split(SEPARATOR), is_gateway, scans, limits)
            for scans in (True, False)
        )
        assert scanned == decoded


def what_readers_see(
    payloads: list[bytes], is_gateway: bool, scans: bool, limits: ts_wire.Limits = DEFAULT_LIMITS
) -> list[str]:
    """They see it as text, since 1, 1.0 and True are equal, and a NaN is equal to nothing."""
    port, group = _Witness(), StreamGroup(keeps_open=False)
    session = connected_session(port, is_gateway, limits)
    if not scans:
        session._dispatcher.scan = lambda frames: None
    streams = rows, whole, _, member = [submissions.stream(session, job, 9) for job in _JOBS]
    for stream in streams:
        session.submit(stream, 0)
    rows.wants_rows, whole.cuts, session.groups[group] = True, None, None
    group.joining.append((member, None))
    group.take_in()
    for now, payload in enumerate(payloads):
        session.on_output([payload], now)
        for each in streams:
            kept = each.rows, each.gathered, each.cuts, each.received, each.is_counted
            port.seen.append(repr((*kept, each.deadline, each.is_done, each.error)))
        port.seen.append(repr(group.rows))
        rows.rows.clear()
        group.rows.clear()
    return port.seen


def step_of(count: int, is_gateway: bool, rid: str = "", quirk: Any = ()) -> bytes:
    """Return a batch with a token for each stream. That of `rid` has the quirk."""
    rows = [ts_wire.OutputRow(each, [999 + count], "", 1, count, 0, [], []) for each in RIDS]
    rows = [replace(row, **dict(quirk)) if row.rid == rid else row for row in rows]
    return encode_rows(rows, 0 if is_gateway else None)[0]


def batch_seeds() -> Iterator[bytes]:
    for quirk, rid, is_gateway in itertools.product(_QUIRKS, RIDS, (True, False)):
        steps = [step_of(count, is_gateway) for count in (1, 2, 3, 4)]
        steps[2] = step_of(3, is_gateway, rid, quirk)
        yield SEPARATOR.join(steps)
