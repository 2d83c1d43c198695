"""The steps of a pipeline. Each checks itself before step one, and runs in its turn."""
