"""Reading tabular data: CSV, TSV, Parquet and JSON tables, and the Criteo click log."""
