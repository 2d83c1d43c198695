"""A task's HTML report, a single self-contained file that opens without a network."""
