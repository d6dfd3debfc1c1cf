"""Calls to engines that delay, refuse, drop replies and die, checking whose replies each gets.

Every call loads a weight version of its own, which the simulated engines repeat in their replies.
"""

import asyncio
import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import ts_wire as w
from ts_wire import transport as t
from ts_wire.testing import SimulatedEngine

_FAULT_RATE = 0.02
_BATCHES = 10
_CALLERS_BY_NAME = 5
_BY_NAME = "update_weights_from_mooncake"
_TAGGED: list[Callable[[str], w.ControlRequest[Any]]] = [
    lambda label: w.UpdateWeightFromDiskReqInput(model_path="/ckpt", weight_version=label),
    lambda label: w.UpdateWeightsFromDistributedReqInput(
        names=[], dtype_names=[], shapes=[], weight_version=label
    ),
    lambda label: w.UpdateWeightsFromTensorReqInput(
        serialized_named_tensors=[], load_format=None, flush_cache=True, weight_version=label
    ),
]
_ENDINGS = {
    t.CallTimeoutError: "Timed out",
    t.CallCancelledError: "Cancelled",
    t.EngineDeadError: "Engine died",
}


class _Trial:
    def __init__(self, client: t.AsyncClient, engines: int) -> None:
        self.client, self.random = client, random.Random(0)
        self.engines = [self.start_engine(index) for index in range(engines)]
        columns = ["Calls", "Succeeded", "Refused", *_ENDINGS.values(), "Stuck", "Misattributed"]
        self.counts = dict.fromkeys(columns, 0)

    def start_engine(self, index: int) -> SimulatedEngine:
        return SimulatedEngine.gateway(self.client.addresses.handshake, first_index=index)

    async def judge(self, handle: t.ExecutionHandle[Any], label: str, *, may_fail: bool) -> None:
        try:
            result = await handle
            replies, ending = result.replies, "Succeeded" if result else "Refused"
            self.counts["Misattributed"] += len(replies) != len(self.engines)
        except t.CallError as error:
            replies, ending = error.replies, _ENDINGS[type(error)] if may_fail else "Stuck"
        self.counts["Calls"] += 1
        self.counts[ending] += 1
        for reply in list[Any](replies):
            refusal = (
                f"no from {reply.engine_index}" if hasattr(reply, "call_id") else f"no {label}"
            )
            self.counts["Misattributed"] += reply.message not in (
                f"loaded version {label}",
                refusal,
            )

    def inject(self, operation: Any, refusal: Callable[[int], str]) -> str:
        index = self.random.randrange(len(self.engines))
        fault = self.random.choice(["delay", "cancel", "refuse", "drop"])
        if fault == "refuse":
            self.engines[index].refuse(operation, refusal(index))
        elif fault == "drop":
            self.engines[index].drop(operation)
        else:
            self.engines[index].delay(operation, self.random.uniform(0, 0.04))
        return fault

    async def call_tagged(self, build: Callable[[str], Any], labels: Iterator[str]) -> None:
        is_clear = False
        for label in labels:
            request, fault = build(label), None
            # Only a call that is sent at once is sure to meet its fault.
            if is_clear and self.random.random() < _FAULT_RATE:
                fault = self.inject(type(request), lambda _: f"no {label}")  # noqa: B023
            handle = self.client.submit(request, timeout=0.02 if fault else 30)
            if fault == "cancel":
                handle.cancel()
            await self.judge(handle, label, may_fail=fault is not None)
            if fault == "drop":
                await self.catch_up()
                self.client.reset(type(request))
            is_clear = fault is None

    async def call_by_name(self, labels: Iterator[str]) -> None:
        for label in labels:
            is_faulty = self.random.random() < _FAULT_RATE
            fault = self.inject(_BY_NAME, lambda index: f"no from {index}") if is_faulty else None
            fields = {"version": 1, "weight_version": label}
            # These calls overlap, so a fault may strike a neighbour: none may wait long.
            handle = self.client.call(_BY_NAME, fields, timeout=0.1)
            if fault == "cancel":
                handle.cancel()
            await self.judge(handle, label, may_fail=True)

    async def kill_during(self, label: str) -> None:
        index, request = self.random.randrange(len(self.engines)), _TAGGED[0](label)
        self.engines[index].die(type(request))
        await self.judge(self.client.submit(request), label, may_fail=True)
        self.engines[index].close()
        self.engines[index] = self.start_engine(index)
        await self.client.wait_ready()
        await self.catch_up()
        self.client.reset()

    async def catch_up(self) -> None:
        """Each engine's replies keep their order, so whatever is owed after this was lost."""
        await self.client.call("flush_cache")

    def close(self) -> None:
        for engine in self.engines:
            engine.close()


async def run_with_faults(calls: int, engines: int) -> dict[str, int]:
    """Return how many calls ended in each way."""
    async with t.AsyncClient.gateway(engines=engines) as client:
        with contextlib.closing(_Trial(client, engines)) as trial:
            await client.wait_ready()
            for batch in range(_BATCHES):
                labels = (f"{batch}.{number}" for number in range(calls // _BATCHES - 1))
                await asyncio.gather(
                    *(trial.call_tagged(build, labels) for build in _TAGGED),
                    *(trial.call_by_name(labels) for _ in range(_CALLERS_BY_NAME)),
                )
                for engine in trial.engines:
                    engine.send_delayed()
                await trial.catch_up()
                await trial.kill_during(f"{batch}.last")
            return trial.counts
