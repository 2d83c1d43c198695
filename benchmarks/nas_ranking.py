"""How well cheap measures rank networks: Spearman's correlation with test accuracy after real training.

One table of random networks is trained for each space. Scores and supernets never see its results.
"""

import json
import statistics

import numpy as np
from nas_common import Lab, parser, spread
from scipy.stats import rankdata, spearmanr

from vega import ClassFactory, ClassType
from vega.search.setup import ScreenSettings

SCORES = ClassFactory.names(ClassType.SCORE)
CHUNK = 8  # networks in one run


def untrained(lab, space, count):
    """Random networks with their scores, each of which is measured because it is an objective."""
    algorithm = {"type": "RandomSearch", "trials": count, "objective_keys": SCORES}
    step = lab.search(space, algorithm, with_train=False, max_valid_steps=1, save_checkpoint=False)
    return lab.run({"score": step}, seed=0)["steps"]["score"]["trials"]


def inherited(lab, space, networks, epochs, seed):
    """Train a supernet, and let it score exactly these networks."""
    algorithm = {"type": "SupernetSearch", "trials": len(networks), "initial": [each["hps"] for each in networks]}
    step = lab.search(space, algorithm, epochs, valid_interval=epochs)
    found = lab.run({"supernet": step}, seed=seed)["steps"]["supernet"]
    by_hps = {json.dumps(trial["hps"], sort_keys=True): trial["performance"]["accuracy"] for trial in found["trials"]}
    return [by_hps[json.dumps(each["hps"], sort_keys=True)] for each in networks], found["seconds"]


def correlation(measure, truth):
    """With the middle 90% of 1,000 resamplings of the networks."""
    measure, truth = np.array(measure, float), np.array(truth)
    draws = np.random.default_rng(0).integers(len(truth), size=(1000, len(truth)))
    low, high = np.nanquantile([spearmanr(measure[rows], truth[rows])[0] for rows in draws], [0.05, 0.95])
    return f"{spearmanr(measure, truth)[0]:.2f} [{low:.2f}, {high:.2f}]"


def measure_space(lab, space, options):
    networks = untrained(lab, space, options.networks)
    descs = [each["desc"] for each in networks]
    chunks = [(descs[start : start + CHUNK], 0) for start in range(0, len(descs), CHUNK)]
    *table, again = lab.map(lambda job: lab.train(*job), [*chunks, (descs[: 2 * CHUNK], 1)])
    truth = [each["test_accuracy"] for chunk in table for each in chunk]
    print(f"\n{space}: {len(truth)} networks, test accuracy {spread(100 * each for each in truth)}")
    noise = [each["test_accuracy"] for each in again]
    print(f"  another seed, first {len(noise)}: {correlation(noise, truth[: len(noise)])}")
    for name in ("parameters", "macs", *SCORES):
        print(f"  {name}: {correlation([each['performance'][name] for each in networks], truth)}", flush=True)
    ranks = sum(rankdata([each["performance"][name] for each in networks]) for name in ScreenSettings().names)
    print(f"  the usual screen, {' + '.join(ScreenSettings().names)}: {correlation(ranks, truth)}")
    if options.seeds:
        seeds = range(options.seeds)
        runs = list(lab.map(lambda seed: inherited(lab, space, networks, options.supernet_epochs, seed), seeds))
        each = "; ".join(correlation(scores, truth) for scores, _ in runs)
        print(f"  supernet, {statistics.mean(seconds for _, seconds in runs):.0f} s, by seed: {each}", flush=True)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--networks", type=int, default=40)
    arguments.add_argument("--supernet-epochs", type=int, default=20)
    arguments.add_argument("--spaces", nargs="+", default=["cells", "inverted"], choices=["cells", "inverted"])
    options = arguments.parse_args()
    lab = Lab(options)
    for space in options.spaces:
        measure_space(lab, space, options)


if __name__ == "__main__":
    main()
