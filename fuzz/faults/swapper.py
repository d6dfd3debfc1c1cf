"""The caller that swaps weights, one swap after another, beside the others."""

import asyncio
import time
from dataclasses import dataclass

import ts_wire as w
from fuzz.faults.checker import GRACE_SECONDS
from fuzz.faults.history import BUCKETS, Attempt, Journal, label_of
from fuzz.faults.waits import Awaiting, Blocking
from fuzz.faults.workload import TIMEOUT_SECONDS, Conditions
from ts_wire import transport as t

# The most calls that one swap waits for, with those that it makes after a failure. On a busy
# machine each of them can return late.
_STEPS = 10


@dataclass
class Swapper:
    """It never calls `reset`: swapping again has to be enough."""

    client: t.Client | t.AsyncClient
    waits: Blocking | Awaiting
    conditions: Conditions
    journal: Journal
    served_since: float = 0.0
    # It takes no part in the doomed batches.
    doomed_submitted = doomed_ended = True

    async def run(self) -> None:
        while not self.conditions.is_over:
            swap = self.journal.begin("swap", _STEPS * (TIMEOUT_SECONDS + GRACE_SECONDS))
            outcome = await self._swap(swap)
            swap.longest_wait = time.monotonic() - swap.started
            self.journal.end(swap, outcome)
            if outcome == "done":
                self.served_since = swap.started
            await self.waits.sleep(0.05)

    async def _swap(self, swap: Attempt) -> str:
        label = label_of(swap.serial)
        loads = [
            w.UpdateWeightsFromDistributedReqInput(
                names=[name],
                dtype_names=["int8"],
                shapes=[[1]],
                group_name=label,
                # Without a version, only its connections can show that an engine was replaced.
                weight_version=label if swap.serial % 2 else None,
            )
            for name in BUCKETS
        ]
        try:
            ending = self.client.swap_weights(iter(loads), timeout=TIMEOUT_SECONDS)
            if asyncio.iscoroutine(ending):
                await self.waits.result(ending)  # type: ignore[arg-type]
        except asyncio.CancelledError:
            return "interrupted"
        except t.SwapError as error:
            swap.error = repr(error)
            swap.statuses = [(each.engine, each.weights) for each in error.fleet]
            if isinstance(error.__cause__, t.CallTimeoutError):
                return "CallTimeoutError"
            is_refused = not all(getattr(reply, "success", True) for reply in error.replies)
            return "refused" if is_refused else "SwapError"
        except Exception as error:
            swap.error = repr(error)
            return "crashed"
        return "done"
