"""Forecasting how long a pipeline takes, and keeping it within a budget. Start reading at `controller.py`."""

PROBE_SECONDS = 12.0  # how long an estimate measures, unless told otherwise
