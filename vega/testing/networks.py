"""What a network promises."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from vega.api import load_model
from vega.compat.data import get_dataset
from vega.datasets.loaders import to_device
from vega.networks.assembly import call
from vega.report.models import Model
from vega.storage.layout import TaskFolder, weights_name
from vega.testing.trials import STEP, finished, one_trial
from vega.trainer.job import Finished
from vega.trainer.torch.batches import main_output, split_batch


class NetworkContract:
    """Set `desc` to a small member of the family, and `dataset` if it cannot take 8 x 8 grey images."""

    desc: Mapping[str, Any]
    dataset: Mapping[str, Any] = {"type": "Digits"}
    trainer: Mapping[str, Any] = {"epochs": 2, "max_train_steps": 12, "optimizer": {"params": {"lr": 0.003}}}

    def train(self, folder: Path, **changes: Any) -> tuple[Finished, list[float], Model]:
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
        with torch.no_grad():
            few, more = (
                main_output(call(module, to_device(split_batch(loader.sample(count))[0], torch.device("cpu"))))
                for count in (1, 4)
            )
        torch.testing.assert_close(few, more[:1], rtol=1e-3, atol=1e-4)
