"""The named scenarios. Each makes something happen, and the observer judges the traffic.

A scenario itself claims only what the observer cannot know, and only on the evidence of the order
in which messages came. None loads weights, releases them, or sends what kills the released engine.
"""

from ts_wire.testing.check.scenarios import generation, operations, pausing
from ts_wire.testing.check.scenarios.basis import Scenario, SkipError

__all__ = ["SCENARIOS", "Scenario", "SkipError"]

SCENARIOS = {
    scenario.name: scenario
    for module in (generation, pausing, operations)
    for scenario in vars(module).values()
    if isinstance(scenario, Scenario)
}
