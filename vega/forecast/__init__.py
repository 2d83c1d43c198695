"""Knowing what a step will cost: a tiny real run measures it, and the real loop runs on a simulated clock."""
