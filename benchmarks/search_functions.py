"""AutoSearch beside Optuna on test functions, after 100 trials.

One objective: regret as on the tables, with the median of random samples as the unit. With noise, searchers see
values disturbed by a tenth of that unit, and the regret is the true one of the trial that looked best.
Two objectives: the hypervolume dominated, as a fraction of the box up to a fixed reference point.
Optima are moved off the centre, where a search might look first.
"""

from functools import cache

import numpy as np
from search_common import options, ours, over_seeds, random_costs, ratio, theirs

TRIALS, NOISE = 100, 0.1


def box(dimensions, low, high):
    return {"hyperparameters": [{"key": f"x{n}", "type": "FLOAT", "range": [low, high]} for n in range(dimensions)]}


def vector(hps):
    return np.array([hps[f"x{n}"] for n in range(len(hps))])


def shifted(hps, by):
    return vector(hps) - by * np.sin(np.arange(len(hps)) * 2.4 + 1)


def branin(hps):
    x, y = vector(hps) * 15 - [5, 0]
    return (
        (y - 5.1 / (4 * np.pi**2) * x**2 + 5 / np.pi * x - 6) ** 2
        + 10 * (1 - 1 / (8 * np.pi)) * np.cos(x)
        + 10
        - 0.397887
    )


def rosenbrock(hps):
    x = vector(hps)
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def rastrigin(hps):
    x = shifted(hps, 2)
    return (x**2 + 10 - 10 * np.cos(2 * np.pi * x)).sum()


def ackley(hps):
    x = shifted(hps, 12)
    return 20 + np.e - 20 * np.exp(-0.2 * np.sqrt((x**2).mean())) - np.exp(np.cos(2 * np.pi * x).mean())


def styblinski_tang(hps):
    x = vector(hps)
    return ((x**4 - 16 * x**2 + 5 * x) / 2 + 39.166166).sum()


def ellipsoid(hps):
    return (np.logspace(0, 3, len(hps)) * shifted(hps, 3) ** 2).sum()


TREE = {
    "hyperparameters": [
        {"key": "kind", "type": "CATEGORY", "range": ["a", "b", "c"]},
        {"key": "rate", "type": "FLOAT_EXP", "range": [1e-5, 1]},
        {"key": "depth", "type": "INT", "range": [1, 20]},
        {"key": "variant", "type": "CATEGORY", "range": ["p", "q"]},
        *({"key": key, "type": "FLOAT", "range": [0, 1]} for key in ("u", "v", "w", "z")),
    ],
    "condition": [
        {"child": child, "parent": parent, "type": "EQUAL", "range": [value]}
        for child, parent, value in [
            ("depth", "kind", "a"), ("variant", "kind", "b"), ("u", "kind", "b"), ("v", "variant", "p"),
            ("w", "variant", "q"), ("z", "kind", "c"),
        ]
    ],
}  # fmt: skip


def tree(hps):
    """A conditional space, in which the best rate depends on the branch."""
    offset, best_rate = {"a": (0.3, -2), "b": (0, -3.5), "c": (0.15, -1)}[hps["kind"]]
    inner = sum(
        3 * (hps[key] - best) ** 2 for key, best in {"u": 0.8, "v": 0.3, "w": 0.1, "z": 0.6}.items() if key in hps
    )
    return (
        offset
        + 0.2 * (hps.get("variant") == "p")
        + inner
        + (np.log10(hps["rate"]) - best_rate) ** 2 / 4
        + abs(hps.get("depth", 6) - 6) / 20
    )


def zdt(hps, bend):
    x = vector(hps)
    distance = 1 + 9 * np.abs(x[1:] - 0.3).mean()
    return x[0], distance * (1 - (x[0] / distance) ** bend)


SINGLE = {
    "Branin 2": (box(2, 0, 1), branin),
    "Rosenbrock 4": (box(4, -2, 2), rosenbrock),
    "Rastrigin 5": (box(5, -5, 5), rastrigin),
    "conditional 8": (TREE, tree),
    "Styblinski-Tang 8": (box(8, -5, 5), styblinski_tang),
    "Ackley 10": (box(10, -32, 32), ackley),
    "ellipsoid 20": (box(20, -5, 5), ellipsoid),
}
DOUBLE = {  # with a reference point
    "ZDT1 6, shifted": (box(6, 0, 1), lambda hps: zdt(hps, 0.5), (1.1, 2.5)),
    "ZDT2 6, shifted": (box(6, 0, 1), lambda hps: zdt(hps, 2), (1.1, 2.5)),
    "Fonseca-Fleming 3": (
        box(3, -2, 2),
        lambda hps: [1 - np.exp(-((vector(hps) + s / 3**0.5) ** 2).sum()) for s in (-1, 1)],
        (1, 1),
    ),
}


@cache
def unit(name):
    return np.median(random_costs(*SINGLE[name]))


def regret(contender, algorithm, name, noise, seed):
    (space, function), rng, seen = SINGLE[name], np.random.default_rng(seed), []

    def measured(hps):
        seen.append(float(function(hps) / unit(name) + noise * rng.standard_normal()))
        return seen[-1]

    tried = contender(algorithm, space, measured, TRIALS, seed)
    return function(tried[np.argmin(seen)]) / unit(name)


def hypervolume(contender, algorithm, name, seed):
    space, function, reference = DOUBLE[name]
    tried = contender(algorithm, space, lambda hps: [float(cost) for cost in function(hps)], TRIALS, seed, objectives=2)
    points = np.minimum(np.array(sorted(tuple(function(hps)) for hps in tried)) / reference, 1)
    return np.diff([*points[:, 0], 1]) @ (1 - np.minimum.accumulate(points[:, 1]))


def main():
    settings, rows = options(__doc__), []
    contenders = [(ours, "AutoSearch"), (theirs, "TPESampler"), (ours, "RandomSearch")]
    print(f"{'mean regret':28} {'ours':>8} {'TPE':>8} {'random':>8}")
    for name, noise in ((name, noise) for name in SINGLE for noise in (0, NOISE)):
        unit(name)
        rows.append([over_seeds(regret, settings, *contender, name, noise).mean() for contender in contenders])
        print(f"{name + (', noisy' if noise else ''):28}", *(f"{value:8.4f}" for value in rows[-1]), flush=True)
    auto, tpe, random = np.array(rows).T
    print(f"ratio to TPE {ratio(auto, tpe):.2f}; worse than random on {(auto > random).sum()} of {len(rows)}")

    contenders = [(ours, "AutoSearch"), (theirs, "TPESampler"), (theirs, "NSGAIISampler"), (ours, "EvolutionAlgorithm")]
    print(f"{'mean hypervolume':28} {'ours':>8} {'TPE':>8} {'NSGA-II':>8} {'our NSGA':>8}")
    for name in DOUBLE:
        print(
            f"{name:28}",
            *(f"{over_seeds(hypervolume, settings, *c, name).mean():8.4f}" for c in contenders),
            flush=True,
        )


if __name__ == "__main__":
    main()
