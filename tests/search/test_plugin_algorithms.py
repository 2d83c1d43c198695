"""Vega's protocol for users' own search algorithms."""

from pathlib import Path

import pytest
from helpers import BOWL, TINY, digits, lines, results, run, search, start, trials, write

import vega
from vega import ClassFactory, ClassType

WALK = """
import numpy as np
from vega.common import ConfigSerializable
from vega.core.search_algs import SearchAlgorithm

class Policy(ConfigSerializable):
    count = 2
    stride = 1.0

class WalkConfig(ConfigSerializable):
    policy = Policy

@ClassFactory.register(ClassType.SEARCH_ALGORITHM)
class Walk(SearchAlgorithm):
    config = WalkConfig()

    def __init__(self, search_space=None, **kwargs):
        super().__init__(search_space, **kwargs)
        self.asked, self.best = 0, (-99, self.search_space.sample()["x"])

    def search(self):
        if random.random() < 0.3:
            return None
        self.asked += 2
        step = lambda: self.best[1] + np.float32(NOISE()) * self.config.policy.stride
        return [(self.asked - 1, {"x": step()}), {"worker_id": self.asked, "encoded_desc": {"x": step()}, "rung_id": 3}]

    def update(self, record):
        log("updates", record["worker_id"], record["status"], record.get("rung_id"), record["rewards"] is None)
        self.best = max(self.best, (record["rewards"] or -99, record["hps"]["x"]))

    @property
    def is_completed(self):
        return self.asked >= self.config.policy.count

NOISE = np.random.randn

@trainer
def fit(trial):
    if trial.id == 5 and os.environ.get("CRASH") and once("crashed"):
        kill_driver()
    return (trial.hps["x"] - 1) ** 2 / (trial.id != 3)
"""


def walk(count):
    return search() | {"search_algorithm": {"type": "Walk", "policy": {"count": count}, "objective_keys": "loss"}}


def test_vegas_protocol():
    write(WALK, hpo=walk(4))
    result = run()
    assert lines("updates") == [
        "1 finished None False",
        "2 finished 3 False",
        "3 error None True",
        "4 finished 3 False",
    ]
    assert all(type(trial.hps["x"]) is float for trial in result.trials)
    assert ClassFactory.get_cls(ClassType.SEARCH_ALGORITHM, "Walk").config.policy.count == 2
    assert len(run("capped", overrides={"hpo.search_algorithm.trials": 1}).trials) == 1


@pytest.mark.parametrize("seeded", [True, False])
def test_a_plugin_algorithm_is_replayed_on_resume(seeded, monkeypatch):
    write(WALK if seeded else WALK.replace("np.random.randn", "np.random.default_rng().normal"), hpo=walk(10))
    run("unbroken")
    monkeypatch.setenv("CRASH", "1")
    assert start().wait() == -9
    before = trials()
    run(resume=True)
    assert [trial["hps"] for trial in trials()[:5]] == [trial["hps"] for trial in before]
    assert len(trials()) == 10
    assert (results() == results("tasks/unbroken")) == seeded
    assert ("answers differently" in Path("tasks/t/logs/pipeline.log").read_text()) != seeded


@pytest.mark.usefixtures("inline")
def test_the_same_id_again_continues_a_trial():
    code = """
    @ClassFactory.register(ClassType.SEARCH_ALGORITHM)
    class Rungs:
        def __init__(self):
            self.lengths = [3, 2]
        def search(self):
            return 1, {}, {"trainer": {"epochs": self.lengths.pop()}}
        is_completed = property(lambda self: not self.lengths)

    @trainer
    def fit(trial):
        for epoch in trial.epochs:
            log(trial.dir / "state", epoch)
            log("ran", epoch)
            trial.report(epoch, loss=-len((trial.dir / "state").read_text().split()))
    """
    write(code, hpo=search(None, algorithm="Rungs"))
    assert (run().best_value, lines("ran")) == (-5, list("01234"))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("return 'x'", "expected {'worker_id'"),
        ("pass", "proposed nothing"),
        ("return 0, {'x': 1}", "worker_id 0 again"),
    ],
)
@pytest.mark.usefixtures("inline")
def test_a_broken_algorithm_fails_the_step(body, message, monkeypatch):
    monkeypatch.setattr("vega.execution.trial_loop._MAX_IDLE_ANSWERS", 5)
    code = f"@ClassFactory.register('search_algorithm')\nclass Bad:\n is_completed = False\n def search(self): {body}"
    write(BOWL + code, hpo=search(algorithm="Bad"))
    with pytest.raises(vega.RunFailed, match=message):
        run()


@pytest.mark.usefixtures("inline")
def test_an_algorithm_decodes_its_own_samples_from_the_descriptions_that_it_is_handed():
    code = """
    from vega.core.search_algs import SearchAlgorithm

    @ClassFactory.register(ClassType.SEARCH_ALGORITHM)
    class Doubling(SearchAlgorithm):
        def search(self):
            return self.search_space_list.pop()
        def decode(self, sample):
            return 7, sample | {"widths": 2 * sample["widths"]}, {"trainer.seed": 3}, {"parent": sample["widths"]}
        def update(self, record):
            log("parents", record["parent"])
        is_completed = property(lambda self: not self.search_space_list)
    """
    second = digits("SearchPipeStep", desc=None, max_train_steps=1) | {"search_algorithm": {"type": "Doubling"}}
    second["pipe_step"]["models_folder"] = "{local_base_path}/output/first"
    write(code, first=digits(max_train_steps=1), second=second)
    (trial,) = run().trials
    assert (trial.id, trial.desc, trial.hps, lines("parents")) == (7, TINY | {"widths": 8}, {"trainer.seed": 3}, ["4"])
