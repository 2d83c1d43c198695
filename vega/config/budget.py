from vega.config.quota import Budget, on_resuming, read_budget

__all__ = ["Budget", "on_resuming", "read_budget"]
