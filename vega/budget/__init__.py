"""Knowing what a step will cost: a tiny real run measures it, and the real loop runs on a simulated clock."""

PROBE_SECONDS = 12.0  # how long an estimate measures, unless told otherwise
