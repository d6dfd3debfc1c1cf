"""Pools of distinct messages. Repeating one would train the branch predictor and the caches."""

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ts_wire

VOCABULARY = 150_000
_PROJECTIONS = (
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
    "input_layernorm",
    "post_attention_layernorm",
)


def request_id(rng: random.Random) -> str:
    return f"{rng.getrandbits(128):032x}"


def small_reply(rng: random.Random, size: int) -> ts_wire.Message:
    rid = request_id(rng) if rng.random() < 0.25 else None
    return ts_wire.FlushCacheReqOutput(rid=rid, success=rng.random() < 0.9)


def weight_update(rng: random.Random, size: int) -> ts_wire.Message:
    # A random first layer, so that messages share next to no names.
    layers = itertools.count(rng.randrange(100_000))
    names = (f"model.layers.{layer}.{part}.weight" for layer in layers for part in _PROJECTIONS)
    chosen = list(itertools.islice(names, size))
    widths = (1024, 4096, 8192, 14336, 28672)
    return ts_wire.UpdateWeightsFromDistributedReqInput(
        names=chosen,
        dtype_names=["float32" if "norm" in name else "bfloat16" for name in chosen],
        shapes=[rng.choices(widths, k=1 if "norm" in name else 2) for name in chosen],
        weight_version=str(rng.randrange(10_000)),
    )


def internal_state(rng: random.Random, size: int) -> ts_wire.Message:
    makers: list[Callable[[], Any]] = [
        lambda: rng.randrange(1 << rng.randrange(1, 33)),
        rng.random,
        lambda: rng.random() < 0.5,
        lambda: None,
        lambda: f"value-{rng.randrange(1_000_000)}",
        lambda: [rng.randrange(4096) for _ in range(4)],
        lambda: {"enabled": True, "ratio": rng.random()},
    ]
    # An engine's settings keep their names from one reply to the next; the values change.
    state = {f"scheduler_setting_{index}": rng.choice(makers)() for index in range(size)}
    return ts_wire.GetInternalStateReqOutput(internal_state=state)


def output_batch(rng: random.Random, size: int) -> ts_wire.Message:
    tokens = [[rng.randrange(VOCABULARY)] for _ in range(size)]
    with_logprobs = [rng.random() < 0.25 for _ in range(size)]
    return ts_wire.BatchTokenIDOutSlim(
        rids=[request_id(rng) for _ in range(size)],
        output_ids=tokens,
        finished_reasons=rng.choices(["", "stop", "length"], [96, 3, 1], k=size),
        prompt_tokens=[rng.randrange(1, 8192) for _ in range(size)],
        completion_tokens=[rng.randrange(1, 2048) for _ in range(size)],
        cached_tokens=[64 * rng.randrange(32) for _ in range(size)],
        output_token_logprobs_val=[[-rng.random()] if wanted else [] for wanted in with_logprobs],
        output_token_logprobs_idx=[
            list(ids) if wanted else [] for ids, wanted in zip(tokens, with_logprobs, strict=True)
        ],
        num_running=size,
    )


def _request(rng: random.Random, input_ids: list[int]) -> ts_wire.Message:
    return ts_wire.TokenizedGenerateReqInput(
        rid=request_id(rng),
        input_ids=input_ids,
        sampling_params=ts_wire.SamplingParams(max_new_tokens=256, temperature=rng.random()),
    )


def prompt(rng: random.Random, size: int) -> ts_wire.Message:
    return _request(rng, [rng.randrange(VOCABULARY) for _ in range(size)])


_ZIPF_WEIGHTS = list(itertools.accumulate(1 / rank for rank in range(1, VOCABULARY + 1)))


def zipf_prompt(rng: random.Random, size: int) -> ts_wire.Message:
    return _request(rng, rng.choices(range(VOCABULARY), cum_weights=_ZIPF_WEIGHTS, k=size))


@dataclass(frozen=True)
class Workload:
    """`size` is the number of items in a message."""

    name: str
    make: Callable[[random.Random, int], Any]
    size: int
    pool_size: int

    def pool(self, seed: int, scale: int = 1) -> list[Any]:
        """Return the messages. A larger scale makes them larger and fewer."""
        rng = random.Random(seed)
        return [self.make(rng, self.size * scale) for _ in range(self.pool_size // scale)]


BATCH = Workload("Output batch, 256 requests", output_batch, 256, 60)
PROMPT = Workload("Request, 8,192 token ids", prompt, 8192, 30)
WORKLOADS = [
    Workload("Small control reply", small_reply, 1, 2000),
    Workload("Weight update, 700 tensors", weight_update, 700, 40),
    Workload("Internal state, 200 keys", internal_state, 200, 100),
    BATCH,
    PROMPT,
]
ZIPF = Workload("Request, 8,192 Zipf ids", zipf_prompt, 8192, 30)
