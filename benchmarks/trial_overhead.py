"""What an empty trial costs, beside Optuna with SQLite storage, and whether that grows over a long search.

Ours is a whole `vega-run` with one worker process; Optuna runs its trials in its own process. Both draw one number
at random. The whole-run figure divides everything, start-up and output files included, by the number of trials.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from common import in_fresh_process, machine

import vega

PLUGIN = """
from vega import ClassFactory, ClassType

@ClassFactory.register(ClassType.TRAINER)
def empty(trial):
    return {"loss": trial.hps["x"]}
"""
PIPELINE = """
general: {plugins: [empty.py]}
pipeline: [hpo]
hpo:
  pipe_step: {type: SearchPipeStep}
  search_algorithm: {type: RandomSearch, objective_keys: {loss: min}}
  search_space: {hyperparameters: [{key: x, type: FLOAT, range: [0, 1]}]}
  trainer: {type: empty}
"""
WINDOW = 100


def vega_run(folder, trials, *flags):
    """Return the seconds taken and the driver's peak memory."""
    command = [
        sys.executable,
        "-m",
        "vega",
        "pipeline.yml",
        "-t",
        "task",
        f"--set=hpo.search_algorithm.trials={trials}",
    ]
    begun, peak = time.perf_counter(), 0
    driver = psutil.Popen([*command, *flags], cwd=folder, stdout=subprocess.DEVNULL)
    while driver.poll() is None:
        try:
            peak = max(peak, driver.memory_info().rss)
        except psutil.Error:
            break
        time.sleep(0.02)
    assert driver.wait() == 0
    return time.perf_counter() - begun, peak


def optuna_run(trials):
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        study = optuna.create_study(storage=f"sqlite:///{folder}/study.db", sampler=optuna.samplers.RandomSampler(0))
        begun = time.perf_counter()
        study.optimize(lambda trial: trial.suggest_float("x", 0, 1), n_trials=trials)
        return {"version": optuna.__version__, "ms": (time.perf_counter() - begun) / trials * 1000}


def one_round(trials):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "empty.py").write_text(PLUGIN)
        Path(folder, "pipeline.yml").write_text(PIPELINE)
        seconds, peak = vega_run(folder, trials)
        with vega.ReportServer(Path(folder, "tasks", "task")) as reports:
            ends = [trial.ended for trial in reports.store.trials("hpo") if trial.status == "finished"]
        assert len(ends) == trials
        gaps = [(after - before) * 1000 for before, after in zip(ends, ends[1:], strict=False)]  # noqa: RUF007
        early, late = statistics.median(gaps[100 - WINDOW // 2 : 100 + WINDOW // 2]), statistics.median(gaps[-WINDOW:])
        return {
            "ms a trial, whole run": seconds / trials * 1000,
            "ms a trial, around the 100th": early,
            f"ms a trial, around the {trials:,}th": late,
            "late / early": late / early,
            "driver's peak memory, MB": peak / 1e6,
            "seconds to resume and add a trial": vega_run(folder, trials + 1, "--resume")[0],
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10_000)
    parser.add_argument("--optuna-trials", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only-optuna", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only_optuna:
        return print(json.dumps(optuna_run(options.optuna_trials)))

    rounds = []
    for _ in range(options.rounds):
        ours = one_round(options.trials)
        theirs = in_fresh_process(__file__, "--only-optuna", f"--optuna-trials={options.optuna_trials}")
        ratio = ours["ms a trial, whole run"] / theirs["ms"]
        rounds.append(ours | {f"Optuna {theirs['version']}, ms a trial": theirs["ms"], "ours / Optuna's": ratio})
    print(machine())
    for name in rounds[0]:
        values = [found[name] for found in rounds]
        print(f"{name:36} {statistics.median(values):8.3f}   ({min(values):.3f} to {max(values):.3f})")


if __name__ == "__main__":
    main()
