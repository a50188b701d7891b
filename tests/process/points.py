"""The fault points that a park, and its wake, pass."""

from seamless.orchestrator.cycle.steps.step import Step
from seamless.orchestrator.cycle.strategies import STRATEGIES


def park_points(strategy):
    return [
        *(f"park.{step.name}.{when}" for step in STRATEGIES[strategy].steps for when in ("before", "after")),
        *("park.drafted", "park.checkpoint", "park.restore", "park.hand-over", "park.handed-over"),
    ]


def wake_points(strategy):
    undos = (f"undo.{step.name}" for step in STRATEGIES[strategy].steps if step.undo is not Step.undo)
    return ["wake.export", "wake.resume", "wake.clock", "wake.graft", "wake.grafted", *undos]
