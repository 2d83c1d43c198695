"""The cost of an empty trial on our Ray executor, beside Ray Tune's with reused actors, on one local cluster.

Both run one trial at a time and keep their records on disk. The time is from the first trial's end to the last's, so
starting is left out. Run it under `unshare -n` with loopback up, since Ray looks for a cloud's metadata.
"""

import argparse
import os
import statistics
import tempfile
import time

from common import machine

import vega


@vega.ClassFactory.register(vega.ClassType.TRAINER)
def empty(trial):
    return {"loss": trial.hps["x"]}


def ours(trials, folder):
    step = {
        "pipe_step": {"type": "SearchPipeStep"},
        "search_algorithm": {"type": "RandomSearch", "trials": trials, "objective_keys": "loss"},
        "search_space": {"hyperparameters": [{"key": "x", "type": "FLOAT", "range": [0, 1]}]},
        "trainer": {"type": "empty"},
    }
    result = vega.run(
        {"general": {"cluster": "local", "workers": 1}, "pipeline": ["s"], "s": step}, output=folder, quiet=True
    )
    return [trial.ended for trial in result.trials]


def tunes(trials, folder):
    from ray import tune

    ends = []

    class Ends(tune.Callback):
        def on_trial_complete(self, **details):
            ends.append(time.time())

    tune.Tuner(
        lambda config: {"loss": config["x"]},
        param_space={"x": tune.uniform(0, 1)},
        tune_config=tune.TuneConfig(num_samples=trials, reuse_actors=True, max_concurrent_trials=1),
        run_config=tune.RunConfig(storage_path=folder, verbose=0, callbacks=[Ends()]),
    ).fit()
    return ends


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    ray.init("local", include_dashboard=False, logging_level="error")
    costs = {ours: [], tunes: []}
    for _ in range(options.rounds):
        for tool, found in costs.items():
            with tempfile.TemporaryDirectory() as folder:
                ends = tool(options.trials, folder)
            assert len(ends) == options.trials
            found.append((max(ends) - min(ends)) / (len(ends) - 1) * 1000)
    print(f"{machine()}, Ray {ray.__version__}")
    for name, found in zip(("ours", "Ray Tune"), costs.values(), strict=True):
        print(f"{name}: {statistics.median(found):.1f} ms a trial ({min(found):.1f} to {max(found):.1f})")
    print(f"ours / Tune's: {statistics.median(costs[ours]) / statistics.median(costs[tunes]):.3f}")


if __name__ == "__main__":
    main()
