"""The time that AutoSearch takes to suggest a trial, beside Optuna's GPSampler, on the 10-dimensional Ackley function.

Both figures are a whole search's time divided by its trials, so they include each tool's own bookkeeping.
"""

import argparse
import time
from itertools import pairwise

import numpy as np
from common import machine
from search_common import ours, theirs
from search_functions import SINGLE


def milliseconds(contender, algorithm, trials, seed):
    """Return the time from each trial to the next."""
    (space, function), moments = SINGLE["Ackley 10"], []
    contender(algorithm, space, lambda hps: moments.append(time.perf_counter()) or float(function(hps)), trials, seed)
    return [(after - before) * 1000 for before, after in pairwise(moments)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--long", type=int, default=5000, help="trials of the long search")
    options = parser.parse_args()
    print(machine())
    means = []
    for contender, algorithm in ((ours, "AutoSearch"), (theirs, "GPSampler")):
        milliseconds(contender, algorithm, 12, 0)  # imports
        means.append(np.mean([milliseconds(contender, algorithm, 100, seed) for seed in range(options.seeds)]))
    print(f"up to 100 trials: ours {means[0]:.1f} ms, GPSampler {means[1]:.1f} ms, ratio {means[0] / means[1]:.2f}")
    late = milliseconds(ours, "AutoSearch", options.long, 0)[-options.long // 10 :]
    print(f"the last tenth of {options.long:,} trials: mean {np.mean(late):.1f} ms, slowest {max(late):.1f} ms")


if __name__ == "__main__":
    main()
