"""Checking a whole pipeline, running its steps in order, and resuming it."""
