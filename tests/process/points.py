"""The fault points that a park with the `ram` strategy, and its wake, pass."""

from seamless.orchestrator.park import STEPS

_STEPS = [step for step in STEPS if "ram" in step.strategies]
PARK_POINTS = [
    *(f"park.{step.name}.{when}" for step in _STEPS for when in ("before", "after")),
    *("park.checkpoint", "park.restore", "park.hand-over", "park.handed-over"),
]
WAKE_POINTS = [
    *("wake.export", "wake.resume", "wake.clock", "wake.graft", "wake.grafted"),
    *(f"undo.{step.name}" for step in _STEPS if step.undo),
]
