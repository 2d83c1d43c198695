"""Schedulers decide how far each trial runs. They see only values, so they run as well on a simulated clock."""
