"""Horovod: its shell launchers, its ranks, and building it."""
