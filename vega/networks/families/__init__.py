"""Networks that repeat a searched cell."""
