"""The fault points that a park, and its wake, pass."""

from seamless.orchestrator.cycle.park import STEPS


def park_points(strategy):
    steps = [step for step in STEPS if strategy in step.strategies]
    return [
        *(f"park.{step.name}.{when}" for step in steps for when in ("before", "after")),
        *("park.checkpoint", "park.restore", "park.hand-over", "park.handed-over"),
    ]


def wake_points(strategy):
    undos = (f"undo.{step.name}" for step in STEPS if strategy in step.strategies and step.undo)
    return ["wake.export", "wake.resume", "wake.clock", "wake.graft", "wake.grafted", *undos]


PARK_POINTS, WAKE_POINTS = park_points("ram"), wake_points("ram")
