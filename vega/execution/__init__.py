"""Executors, which run jobs and send back events, and the snapshot from which their workers start."""
