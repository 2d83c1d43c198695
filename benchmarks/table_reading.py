"""Reading a table of 500,000 rows, beside `polars.read_csv`.

The table has eight columns of numbers (one with gaps), a date, three of categories and a class. Each figure is the
median of the CPU seconds, over all threads, that fresh processes take after their imports. "First" parses the file and
fills the cache, as a run's driver does; "again" takes it from the cache, as each worker does. "To inputs" adds the
splits, the statistics, the encoding and the digest.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from common import in_fresh_process, machine


def write_table(path, rows, separator, decimal):
    rng = np.random.default_rng(0)
    columns = {f"x{n}": pl.Series(rng.normal(0, 10.0 ** (n % 4), rows)).round(5) for n in range(7)}
    columns["count"] = pl.Series(rng.integers(0, 5000, rows)).set(pl.Series(rng.random(rows) < 0.05), None)
    columns["day"] = pl.Series(rng.integers(18_000, 20_000, rows)).cast(pl.Date)
    for name, count in {"town": 300, "shop": 20, "plan": 3, "kind": 2}.items():
        columns[name] = pl.Series([f"{name}{n}" for n in range(count)]).gather(rng.integers(0, count, rows))
    path.write_text(pl.DataFrame(columns).write_csv(separator=separator).replace(".", decimal))


def measure(what, path, separator):
    if what == "polars":
        begun = time.process_time()
        pl.read_csv(path, separator=separator, decimal_comma=separator == ";", try_parse_dates=True)
        return [time.process_time() - begun]
    from vega.config.diagnostics import Diagnostics
    from vega.config.node import Node
    from vega.datasets.plan import plan_data
    from vega.datasets.splits import SourceCache

    plan = plan_data(Node.of({"type": "Table", "data_path": str(path), "target": "kind"}), Diagnostics())
    begun = time.process_time()
    rows = SourceCache().open(plan, "train")
    read = time.process_time() - begun
    encoded = rows.prepared(rows, rows.cut(rows.everything(), 0.72)[0])
    assert encoded.digest
    return [read, time.process_time() - begun]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return print(json.dumps(measure(*options.measure)))
    print(f"{machine()}, Polars {pl.__version__}\n")
    print("| File | MB | `read_csv` | First | Again | First, to inputs | Again, to inputs |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        for name, separator, decimal in (("Decimal points", ",", "."), ("Decimal commas", ";", ",")):
            write_table(path, options.rows, separator, decimal)
            runs = []
            for _ in range(options.repeats):
                os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=folder)
                polars, first, again = (
                    in_fresh_process(__file__, "--measure", what, path, separator)
                    for what in ("polars", "vega", "vega")
                )
                runs.append([*polars, first[0], again[0], first[1], again[1]])
            seconds = " | ".join(f"{statistics.median(column):.2f} s" for column in zip(*runs, strict=True))
            print(f"| {name} | {path.stat().st_size / 1e6:.0f} | {seconds} |")


if __name__ == "__main__":
    main()
