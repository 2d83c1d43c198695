"""Looks at a user's data and writes a first pipeline for it, which is what `vega init` does."""
