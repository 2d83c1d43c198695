"""Baselines and seeds: was the search worth it?"""

import json
from pathlib import Path

import pytest
from helpers import (
    TINY,
    command,
    digits,
    digits_search,
    lines,
    problems,
    run,
    search,
    status,
    step_problems,
    train,
    trials,
    vega_run,
    write,
)
from scipy import stats

import vega
from vega.report.gain import Group, judge

NOISY = """
@trainer
def fit(trial):
    log("seeds", trial.seed)
    if Path("crash").exists() and len(Path("seeds").read_text().split()) == 24:
        kill_driver()
    return {"loss": WEIGHT * (trial.hps.get("x", -3) - 1) ** 2 + random.random()}
"""
WIDTHS = [{"key": "network.widths", "type": "INT", "range": [2, 40]}]


def compared(step, **settings):
    return step | {"pipe_step": step["pipe_step"] | settings}


def test_the_interval_is_welchs():
    ours, theirs = [0.91, 0.93, 0.92], [0.88, 0.9, 0.85, 0.91]
    low, high = stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval(0.95)

    def judged(ours, theirs, way):
        best = Group(name="model 1", baseline=None, values=ours, failed=0)
        found = judge(Group(name="own", baseline="own", values=theirs, failed=0), best, way)
        return found.gain, found.margin, found.verdict

    assert judged(ours, theirs, "max") == pytest.approx(((low + high) / 2, (high - low) / 2, "within noise"))
    assert [judged([1, 1.1, 1.2], [3, 3.1, 3.3], way)[2] for way in ("min", "max")] == ["better", "worse"]
    assert judged([1.0, 1.0], [1.0, 1.0], "max") == (0.0, 0.0, "within noise")
    assert judged([1.0], [5.0], "min") == (4.0, None, "unknown")


@pytest.mark.parametrize(("weight", "verdict"), [(1, "the search was worth it"), (0, "that is within noise")])
def test_a_gain_is_told_from_noise_also_across_a_kill(weight, verdict):
    code = NOISY.replace("WEIGHT", str(weight))
    write(code, {"seed": 1}, hpo=search(20), final=compared(train(), baseline=["own", "random"], seeds=4))
    if weight:
        Path("crash").touch()
        assert vega_run().returncode == -9
    done = vega_run("--resume")
    (own,) = [line for line in done.stdout.splitlines() if line.startswith("Against the file's own model")]
    assert own.endswith(f"(95% interval): {verdict}.")
    assert own.replace("'", "&#39;") in Path("tasks/t/report.html").read_text()
    searched, final = status()["steps"]
    assert (final["best"], len(final["trials"]), len(set(lines("seeds")))) == (searched["best"], 12, 32)
    assert len({trial["hps"].get("x") for trial in final["trials"]}) == 1 + 1 + 4
    assert [(group["baseline"], len(group["values"])) for group in final["comparison"]["groups"]] == [
        (None, 4),
        ("own", 4),
        ("random", 4),
    ]


@pytest.mark.slow
def test_baselines_keep_the_quota_start_from_nothing_and_are_forecast():
    final = compared(digits(desc=None, max_train_steps=1, refit=True), baseline=["own", "random"], seeds=2)
    steps = {"search": digits_search(WIDTHS, epochs=3), "train": final, "again": digits("BenchmarkPipeStep", None)}
    write("", {"quota": "parameters < 8000"}, **steps)
    result = run().steps
    widths = {
        kind: [t.desc["widths"] for t in result["train"].trials if t.extras.get("baseline") == kind]
        for kind in ("own", "random")
    }
    assert widths["own"] == [TINY["widths"]] * 2
    assert len(widths["random"]) == 2
    assert all(t["performance"]["parameters"] < 8000 and t["performance"]["test_accuracy"] < 0.5 for t in trials(1))
    assert result["search"].models[0].performance["accuracy"] > 0.8
    assert [t["id"] for t in trials(2)] == [result["search"].models[0].id]
    assert status()["steps"][1]["comparison"]["metric"] == "test_accuracy"
    forecast = json.loads(command("vega", "estimate", "pipeline.yml", "--json", "--probe-seconds=1").stdout)
    assert [step["trials"] for step in forecast["steps"]] == [2, 6, 1]


def test_an_own_baseline_passes_the_check_beside_models_that_are_still_to_be_downloaded():
    write(t=compared(digits(), baseline="own", models_folder="s3://bucket/models"))
    assert problems() == []


def test_a_comparison_that_cannot_be_made_is_refused():
    assert "none comes before" in step_problems(digits(), compared(digits(), baseline="random"))
    assert "nothing to compare" in step_problems(compared(digits(), baseline="own"))
    assert "would make all 3" in step_problems(compared(digits(seed=1), seeds=3))
    assert "did you mean 'random'" in step_problems(digits(), compared(digits(), baseline="randon"))
    write(s=digits_search(WIDTHS), t=compared(digits(), baseline="own", load_weights=True))
    assert "a start that the baseline does not have" in problems(severity="warning")[0]


@pytest.mark.usefixtures("inline")
def test_a_baseline_that_failed_is_named_and_withholds_the_verdict(capsys):
    code = """
    @trainer
    def fit(trial):
        if "x" not in trial.hps and once("failed"):
            raise MemoryError("too large")
        return {"loss": (trial.hps.get("x", -50) - 1) ** 2 + random.random()}
    """
    write(code, hpo=search(1), final=compared(train(), baseline="own", seeds=3))
    result = vega.run("pipeline.yml", task_id="t")
    said = "no verdict: 1 of its 3 trainings failed (trial 2: MemoryError: too large"
    assert said in " ".join(capsys.readouterr().out.split())
    assert said in Path("tasks/t/report.html").read_text()
    (own,) = result.comparison.baselines
    assert (own.verdict, own.failed, len(own.values)) == ("unknown", 1, 2)
    (own,) = run(resume=True, retry_failed=True).comparison.baselines
    assert (own.verdict, own.failed, len(own.values)) == ("better", 0, 3)


def test_failed_trainings_of_the_best_model_withhold_the_verdict_too():
    best = Group(name="model 1", baseline=None, values=[0.9, 0.91], failed=3, cause="trial 4: NaN")
    judged = judge(Group(name="the file's own model", baseline="own", values=[0.8, 0.81, 0.8], failed=0), best, "max")
    assert judged.verdict == "unknown"
    assert "no verdict: 3 of the best model's 5 trainings failed (trial 4: NaN)" in judged.sentence
