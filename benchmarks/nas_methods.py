"""Each method beside random search: the same space, quota and `--budget` on one core, start-up included.

A method's winner is then trained from nothing with two new seeds, and scored on the test images. Random search trains
every trial fully. The methods that share weights are given more epochs than fit, and the budget shortens them.
"""

import json
import statistics

from nas_common import BudgetRefused, Lab, parser, spread, winner

QUOTA = "macs < 3000000"  # half of the largest network's
ENDLESS_EPOCHS = 60
RECIPE = {"type": "AutoSearch", "screen": True}
# By name: the algorithm, its share of the time, and its trainer's settings.
SHARING = {"epochs": ENDLESS_EPOCHS, "valid_interval": ENDLESS_EPOCHS}
METHODS = {
    "random": ({"type": "RandomSearch"}, 1, {}),
    "random, a third of the time": ({"type": "RandomSearch"}, 1 / 3, {}),
    "recipe, a third of the time": (RECIPE, 1 / 3, {}),
    "screen by MACs, a third of the time": (RECIPE | {"screen": "macs"}, 1 / 3, {}),
    "recipe": (RECIPE, 1, {}),
    "AutoSearch": ({"type": "AutoSearch"}, 1, {}),
    "supernet": ({"type": "SupernetSearch"}, 1, SHARING),
    "CARS": ({"type": "CARSAlgorithm", "policy": {"ga_interval": 2, "warmup": 8}}, 1, SHARING),
    "DARTS": ({"type": "DifferentialAlgorithm"}, 1, SHARING),
    "second-order DARTS": ({"type": "DifferentialAlgorithm", "second_order": True}, 1, SHARING),
    "backbones, random": ({"type": "BackboneNas", "policy": {"random_ratio": 1}}, 1, {}),
    "backbones, BackboneNas": ({"type": "BackboneNas", "range": {"min_sample": 5}}, 1, {}),
}


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--seconds", type=int, default=150)
    arguments.add_argument("--methods", nargs="+", default=list(METHODS), choices=list(METHODS))
    options = arguments.parse_args()
    lab = Lab(options)

    def search(job):
        seed, (algorithm, share, trainer) = job[0], METHODS[job[1]]
        step = lab.search("backbones" if job[1].startswith("backbones") else "cells", algorithm, **trainer)
        try:
            task = lab.run({"search": step}, seed=seed, quota=QUOTA, budget=f"{options.seconds * share:g}s")
        except BudgetRefused as config_error:
            print(f"{job[1]}, seed {seed}, is left out: {config_error}", end="", flush=True)
            return None
        return task["steps"]["search"]

    jobs = [(seed, name) for seed in range(1, options.seeds + 1) for name in options.methods]
    searches = {job: step for job, step in zip(jobs, lab.map(search, jobs), strict=True) if step}
    winners = {job: json.dumps(winner(step)["desc"], sort_keys=True) for job, step in searches.items()}
    distinct = sorted(set(winners.values()))
    finals = list(lab.map(lambda seed: lab.train([json.loads(desc) for desc in distinct], seed), (101, 102)))
    for name in dict.fromkeys(name for _, name in searches):
        own = [job for job in searches if job[1] == name]
        places = [distinct.index(winners[job]) for job in own]
        accuracies = [100 * statistics.mean(final[place]["test_accuracy"] for final in finals) for place in places]
        print(
            f"{name}: test accuracy {spread(accuracies)}, "
            f"million MACs {spread((finals[0][place]['macs'] / 1e6 for place in places), 1)}, "
            f"networks scored {spread((len(searches[job]['trials']) for job in own), 0)}, "
            f"most epochs {spread((max(trial['epochs'] for trial in searches[job]['trials']) for job in own), 0)}"
        )
    gaps = (100 * abs(first["test_accuracy"] - second["test_accuracy"]) for first, second in zip(*finals, strict=True))
    print(f"two trainings of one network differ by {spread(gaps)}")


if __name__ == "__main__":
    main()
