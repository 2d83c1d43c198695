"""The contract suites for trainers and networks, and a way to run one trial in this process as a worker would."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from vega.api import load_model
from vega.compat.models import get_dataset
from vega.config.general import GeneralSettings
from vega.config.node import Node
from vega.datasets.tensors import to_device
from vega.execution.worker import JobRunner
from vega.networks.assembly import call
from vega.report.models import Model
from vega.report.records import Metrics, Objectives
from vega.storage.layout import TaskFolder, weights_name
from vega.trainer.batches import main_output, split_batch
from vega.trainer.job import Ending, EpochEnded, Failed, Finished, Job, Message, Role, StepSetup, Stopped

STEP = "step"
_EPOCHS = 3


def one_trial(
    section: Mapping[str, object],
    role: Role = Role.TRAIN,
    objectives: Objectives | None = None,
    folder: str | Path = "here",
    on_epoch: Callable[[int], object] | None = None,
    **job: Any,
) -> tuple[Ending, dict[int, Metrics]]:
    """Run a job, and return its ending and its epochs' metrics. It is stopped when `on_epoch` returns True."""
    node, task = Node.of(section), TaskFolder(Path(folder).absolute())
    general = GeneralSettings(device_category="CPU")
    setup = StepSetup(name=STEP, role=role, section=node, general=general, objectives=objectives or {}, folder=task)
    epochs: dict[int, Metrics] = {}

    def send(message: Message) -> bool:
        if not isinstance(message, EpochEnded):
            return False
        stops = on_epoch is not None and on_epoch(message.epoch) is True
        epochs[message.epoch] = message.metrics
        return stops

    return JobRunner(setup).run(Job(**{"trial": 1, "seed": 5, **job}), send), epochs


def finished(ending: Ending) -> Finished:
    """Return a job's result, or fail the test with the job's error."""
    assert isinstance(ending, Finished), (ending.traceback or ending.error) if isinstance(ending, Failed) else ending
    return ending


class TrainerContract:
    """The tests that a trainer must pass. Set `step` to its sections, and `objective` to a metric that it reports."""

    step: Mapping[str, object]
    objective = "accuracy"
    hps: Mapping[str, object] = {}  # the trial's hyperparameters, by their dotted keys

    def run(self, folder: Path, **job: Any) -> tuple[Ending, dict[int, Metrics]]:
        """Run a search trial of three epochs in a folder."""
        objectives: Objectives = {self.objective: "max"}
        return one_trial(self.step, Role.SEARCH, objectives, folder, hps=dict(self.hps), total_epochs=_EPOCHS, **job)

    def test_every_epoch_is_reported_and_the_same_seed_gives_the_same(self, tmp_path: Path) -> None:
        (ending, epochs), (again, epochs_again) = (self.run(tmp_path / name) for name in ("first", "again"))
        assert finished(ending).performance[self.objective] == finished(again).performance[self.objective]
        assert list(epochs) == list(range(_EPOCHS))
        assert epochs == epochs_again

    def test_a_paused_trial_goes_on_as_an_unbroken_one(self, tmp_path: Path) -> None:
        unbroken = self.run(tmp_path / "unbroken")[1]
        pause, before = self.run(tmp_path / "paused", pause_at=1)
        assert finished(pause).paused, "it must run only the epochs that it is given"
        ending, after = self.run(tmp_path / "paused", attempt=2, history=before)
        assert not finished(ending).paused
        assert before | after == unbroken, "it must save its state in its folder, and take that up again"

    def test_it_stops_when_it_is_told_to(self, tmp_path: Path) -> None:
        ending, epochs = self.run(tmp_path, on_epoch=lambda epoch: True)
        assert (ending, list(epochs)) == (Stopped(), [0])


class NetworkContract:
    """The tests that a network must pass. Set `desc` to a small one, and `dataset` unless 8 x 8 gray images suit it."""

    desc: Mapping[str, object]
    dataset: Mapping[str, Any] = {"type": "Digits"}
    trainer: Mapping[str, object] = {"epochs": 2, "max_train_steps": 12, "optimizer": {"params": {"lr": 0.003}}}

    def train(self, folder: Path, **changes: object) -> tuple[Finished, list[float], Model]:
        """Train the network, and return the result, each epoch's loss and the saved model."""
        section = {"dataset": self.dataset, "model": {"model_desc": self.desc}, "trainer": {**self.trainer, **changes}}
        ending, epochs = one_trial(section, folder=folder)
        result, weights = finished(ending), TaskFolder(folder).trial(STEP, 1) / weights_name(1)
        model = Model(id=1, desc=dict(self.desc), weights=weights, fitted_to=result.fitted_to)
        return result, [metrics["train_loss"] for metrics in epochs.values()], model

    def test_it_learns(self, tmp_path: Path) -> None:
        losses = self.train(tmp_path)[1]
        assert losses[-1] < losses[0]

    def test_the_same_seed_gives_the_same_result(self, tmp_path: Path) -> None:
        first, again = (self.train(tmp_path / name, epochs=1, max_train_steps=2)[0] for name in ("first", "again"))
        assert first.performance == again.performance

    def test_it_loads_as_it_was_counted_and_treats_each_item_alone(self, tmp_path: Path) -> None:
        result, _, model = self.train(tmp_path, epochs=1, max_train_steps=2)
        module, settings = load_model(model), {k: v for k, v in self.dataset.items() if k != "type"}
        assert sum(weight.numel() for weight in module.parameters()) >= result.performance["parameters"] > 0
        loader = get_dataset(self.dataset["type"], "val", **settings).loader
        batches = (to_device(split_batch(loader.sample(count))[0], torch.device("cpu")) for count in (1, 4))
        with torch.no_grad():
            few, more = (main_output(call(module, inputs)) for inputs in batches)
        torch.testing.assert_close(few, more[:1], rtol=1e-3, atol=1e-4)
