"""The fault points that a park, and its wake, pass."""

from seamless.orchestrator.cycle.steps.step import Step
from seamless.orchestrator.cycle.strategies import STRATEGIES

_OF_COPYING = ("park.drafted", "park.checkpoint", "park.restore", "park.hand-over", "park.handed-over")
_OF_RESUMING = ("wake.export", "wake.resume", "wake.clock", "wake.graft", "wake.grafted")


def park_points(name):
    strategy = STRATEGIES[name]
    steps = (f"park.{step.name}.{when}" for step in strategy.steps for when in ("before", "after"))
    return [*steps, *_OF_COPYING * strategy.pauses]


def wake_points(name):
    strategy = STRATEGIES[name]
    undos = (f"undo.{step.name}" for step in strategy.steps if step.undo is not Step.undo)
    return [*_OF_RESUMING * strategy.pauses, *undos]
