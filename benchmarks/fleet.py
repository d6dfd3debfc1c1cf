"""A made-up fleet's traffic, for trying the page at any size.

Engines serve a steady stream of requests. Now and then a trainer pauses them all and loads new
weights, and now and then it flushes at the wrong time and is refused.
"""

import random
from collections.abc import Iterator, Sequence
from itertools import count

import ts_wire
from ts_wire.capture import CapturedMessage

_LONGEST_PROMPT = 2800
_STEP_SECONDS = 0.02
_STEPS_BETWEEN_SWAPS = 400
_SWAPS_BETWEEN_REFUSALS = 5


class Fleet:
    """Iterating yields the messages of `requests` requests, the same ones each time."""

    def __init__(self, requests: int, engines: int = 4, running: int = 32) -> None:
        self._requests_left, self._running = requests, running
        self._random = random.Random(0)
        self._text = self._random.choices(range(150_000), k=_LONGEST_PROMPT)
        self._time = 1_800_000_000.0
        self._call_ids = count()
        # For each engine's running requests: the prompt's length, the tokens sent, and the most.
        self._engines: list[dict[str, list[int]]] = [{} for _ in range(engines)]

    def __iter__(self) -> Iterator[CapturedMessage]:
        for step in count(1):
            if not self._requests_left and not any(self._engines):
                return
            self._time += _STEP_SECONDS * self._random.uniform(0.8, 1.2)
            for engine in range(len(self._engines)):
                yield from self._step(engine)
                yield from self._submit(engine)
            if step % _STEPS_BETWEEN_SWAPS == 0:
                yield from self._swap(step // _STEPS_BETWEEN_SWAPS)

    def _submit(self, engine: int) -> Iterator[CapturedMessage]:
        running, rng = self._engines[engine], self._random
        while len(running) < self._running and self._requests_left:
            self._requests_left -= 1
            rid, prompt = f"{rng.getrandbits(128):032x}", rng.randint(20, _LONGEST_PROMPT)
            most = 2 + int(rng.expovariate(1 / 25))
            running[rid] = [prompt, 0, most]
            request = ts_wire.TokenizedGenerateReqInput(
                rid=rid,
                input_ids=self._text[:prompt],
                sampling_params=ts_wire.SamplingParams(max_new_tokens=most),
                stream=True,
            )
            yield self._message(engine, ts_wire.encode_request(request), is_output=False)

    def _step(self, engine: int) -> Iterator[CapturedMessage]:
        running = self._engines[engine]
        if not running:
            return
        for counts in running.values():
            counts[1] += 1
        batch = ts_wire.BatchTokenIDOutSlim(
            rids=list(running),
            output_ids=[[self._random.randrange(150_000)] for _ in running],
            finished_reasons=[
                "length" if sent == most else "" for _, sent, most in running.values()
            ],
            prompt_tokens=[prompt for prompt, _, _ in running.values()],
            completion_tokens=[sent for _, sent, _ in running.values()],
            cached_tokens=[0] * len(running),
            output_token_logprobs_val=[[]] * len(running),
            output_token_logprobs_idx=[[]] * len(running),
            engine_index=engine,
        )
        self._engines[engine] = {rid: each for rid, each in running.items() if each[1] < each[2]}
        yield self._message(engine, ts_wire.encode_output(batch), is_output=True)

    def _swap(self, version: int) -> Iterator[CapturedMessage]:
        body = {"model_path": "/weights", "weight_version": str(version), "flush_cache": False}
        yield from self._call("pause_generation", {"mode": "keep"}, 0.002)
        if version % _SWAPS_BETWEEN_REFUSALS == 2:
            yield from self._call("flush_cache", None, 0.001, success=False)
        yield from self._call("update_weights_from_disk", body, self._random.uniform(0.4, 1.6))
        yield from self._call("continue_generation", None, 0.002)

    def _call(
        self, method: str, body: object, seconds: float, success: bool = True
    ) -> Iterator[CapturedMessage]:
        call_ids = [next(self._call_ids) for _ in self._engines]
        for engine, call_id in enumerate(call_ids):
            call = ts_wire.ControlCall(call_id=call_id, method=method, args=[body] if body else [])
            yield self._message(engine, ts_wire.encode_request(call), is_output=False)
        self._time += seconds
        for engine, call_id in enumerate(call_ids):
            reply = ts_wire.ControlReplySlim(call_id=call_id, success=success, engine_index=engine)
            yield self._message(engine, ts_wire.encode_output(reply), is_output=True)

    def _message(
        self, engine: int, frames: Sequence[bytes | memoryview], is_output: bool
    ) -> CapturedMessage:
        self._time += 1e-5
        if is_output:
            return CapturedMessage(list(map(bytes, frames)), self._time, "output", "engine", engine)
        return CapturedMessage(list(map(bytes, frames)), self._time, "input", "frontend", engine)
