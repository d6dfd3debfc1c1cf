"""Finds engines that wait for each other in different weight groups.

An engine takes its calls in order, and one that joins a group or receives a broadcast blocks until
all members do the same. Two engines that were sent two such calls in opposite orders wait for ever.
"""

from typing import TypeAlias

from ts_wire.messages import control
from ts_wire.observer.call import ObservedCall
from ts_wire.observer.engines import ObservedEngine
from ts_wire.observer.findings import Findings
from ts_wire.observer.state import Delivery
from ts_wire.wording import value_text

_COLLECTIVE = (control.InitWeightsUpdateGroupReqInput, control.UpdateWeightsFromDistributedReqInput)
_ENGINES_NAMED = 4

# The calls that each engine has yet to answer, oldest first.
OwedCalls: TypeAlias = dict[ObservedEngine, list[tuple[ObservedCall, Delivery]]]


def crossed(owed: OwedCalls) -> list[ObservedEngine]:
    # For each engine that waits in a group: that group, and those that it would go to next.
    waits = {
        engine: [_group_of(call) for call, _ in calls]
        for engine, calls in owed.items()
        if _group_of(calls[0][0]) is not None
    }
    orders = {(groups[0], later) for groups in waits.values() for later in groups[1:]}
    return [
        engine
        for engine, (first, *others) in waits.items()
        if any(later != first and (later, first) in orders for later in others)
    ]


def report(findings: Findings, owed: OwedCalls, engines: list[ObservedEngine]) -> None:
    firsts = {engine: owed[engine][0] for engine in engines[:_ENGINES_NAMED]}
    told = [f"{e.name} waits in group {value_text(_group_of(c))}" for e, (c, _) in firsts.items()]
    text = f"{' while '.join(told)}: each was sent the other's group second, so neither goes on"
    first, *others = (delivery for _, delivery in firsts.values())
    findings.about(first, "groups-crossed", text, evidence=[each.index for each in others])


def _group_of(call: ObservedCall) -> str | None:
    operation = call.sent.operation
    return operation.group_name if isinstance(operation, _COLLECTIVE) else None
