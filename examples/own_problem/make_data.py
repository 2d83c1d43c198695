"""Write rentals.csv: made-up hourly counts of bicycle rentals, which follow the hour and the weather."""

import numpy as np
import polars as pl

rng = np.random.default_rng(0)
hour, degrees = rng.integers(0, 24, 2000), rng.normal(15, 8, 2000).round(1)
sky = rng.choice(["clear", "cloudy", "rain"], 2000)
rate = np.exp(1.5 - ((hour - 14) / 7) ** 2 + 0.03 * degrees - 0.9 * (sky == "rain"))
pl.DataFrame({"hour": hour, "degrees": degrees, "sky": sky, "rentals": rng.poisson(rate)}).write_csv("rentals.csv")
