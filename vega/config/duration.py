from vega.config.limits import parse_duration

__all__ = ["parse_duration"]
