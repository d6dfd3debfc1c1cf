"""What a server does at each step, beside what its author would write with msgspec."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgspec

from benchmarks import baselines
from benchmarks.baselines import DECODER, ENCODER
from benchmarks.pools import Pool, apply, decode_msgspec, encode_msgspec, encode_ours
from benchmarks.timing import Rival, duration, print_table, race
from benchmarks.workloads import BATCH, PROMPT, ZIPF
from ts_wire import BatchTokenIDOutSlim, Message, OutputRow
from ts_wire.codec import backends
from ts_wire.protocol.rows import encode_rows, rows_of

# A name, the number of messages, and the two loops over them: msgspec's and ours.
_Case = tuple[str, int, Callable[[], None], Callable[[], None]]
_SLIM_STRUCT = baselines.struct_type(BatchTokenIDOutSlim)


def _decode_to_rows(payloads: list[bytes], split: Callable[[Any], object]) -> None:
    for payload in payloads:
        split(Message.decode(payload))


def _decode_to_arrays(payloads: list[bytes]) -> None:
    for payload in payloads:
        Message.decode(payload, token_arrays=True)


def _rows_with_msgspec(rows: list[OutputRow]) -> bytes:
    batch = _SLIM_STRUCT(
        rids=[row.rid for row in rows],
        output_ids=[row.output_ids for row in rows],
        finished_reasons=[row.finished_reason for row in rows],
        prompt_tokens=[row.prompt_tokens for row in rows],
        completion_tokens=[row.completion_tokens for row in rows],
        cached_tokens=[row.cached_tokens for row in rows],
        output_token_logprobs_val=[row.output_token_logprobs_val for row in rows],
        output_token_logprobs_idx=[row.output_token_logprobs_idx for row in rows],
    )
    return ENCODER.encode(batch)


def _internal_rows_with_msgspec(model: Any, rows: list[OutputRow]) -> bytes:
    """`model` has the columns that stay empty."""
    count, output_ids = len(rows), [row.output_ids for row in rows]
    batch = msgspec.structs.replace(
        model,
        rids=[row.rid for row in rows],
        finished_reasons=[
            {"type": row.finished_reason} if row.finished_reason else None for row in rows
        ],
        decoded_texts=[""] * count,
        decode_ids=output_ids,
        read_offsets=[0] * count,
        output_ids=output_ids,
        skip_special_tokens=[True] * count,
        spaces_between_special_tokens=[True] * count,
        no_stop_trim=[False] * count,
        prompt_tokens=[row.prompt_tokens for row in rows],
        completion_tokens=[row.completion_tokens for row in rows],
        cached_tokens=[row.cached_tokens for row in rows],
        output_token_logprobs_val=[row.output_token_logprobs_val for row in rows],
        output_token_logprobs_idx=[row.output_token_logprobs_idx for row in rows],
        output_extra_infos=[{}] * count,
    )
    return ENCODER.encode(batch)


def _row_cases(seed: int) -> Iterator[_Case]:
    pool = Pool(BATCH, seed)
    steps = [batch.rows() for batch in pool.built]
    model = DECODER.decode(encode_rows([], None)[0])
    links: list[tuple[str, int | None, Any, Any]] = [
        ("gateway", 0, BatchTokenIDOutSlim.rows, _rows_with_msgspec),
        ("internal", None, rows_of, partial(_internal_rows_with_msgspec, model)),
    ]
    for link, engine_index, split, with_msgspec in links:
        payloads = [with_msgspec(rows) for rows in steps]
        assert [encode_rows(rows, engine_index) for rows in steps] == [[each] for each in payloads]
        theirs, ours = partial(decode_msgspec, payloads), partial(_decode_to_rows, payloads, split)
        yield f"A batch of 256 to rows, {link} link", len(steps), theirs, ours
        ours = partial(apply, partial(encode_rows, engine_index=engine_index), steps)
        yield (
            f"256 rows to bytes, {link} link",
            len(steps),
            partial(apply, with_msgspec, steps),
            ours,
        )


def _prompt_cases(seed: int) -> Iterator[_Case]:
    core: Any = backends.active
    chosen = core.kernels_in_use()
    for workload, kind in (PROMPT, "ids"), (ZIPF, "Zipf ids"):
        pool = Pool(workload, seed)
        with_arrays = [Message.decode(payload, token_arrays=True) for payload in pool.payloads]
        assert [message.encode() for message in with_arrays] == pool.payloads
        for kernels in reversed(core.kernel_names()):
            core.use_kernels(kernels)
            theirs, ours = (
                partial(decode_msgspec, pool.payloads),
                partial(_decode_to_arrays, pool.payloads),
            )
            yield f"8,192 {kind} into an array, {kernels}", len(with_arrays), theirs, ours
            theirs, ours = partial(encode_msgspec, pool.structs), partial(encode_ours, with_arrays)
            yield f"Encoding that array, {kernels}", len(with_arrays), theirs, ours
        core.use_kernels(chosen)


def steps(options: argparse.Namespace) -> None:
    rows = []
    for cases in _row_cases, _prompt_cases:
        for name, count, theirs, ours in cases(options.seed):
            timings = race({"msgspec": Rival(theirs), "native": Rival(ours)}, options.rounds)
            each = duration(timings["msgspec"].seconds / count)
            rows.append([name, each, f"{timings['native'].ratio:.3f}"])
    print_table("A server's steps", ["Step", "msgspec", "Native"], rows)
