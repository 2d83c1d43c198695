"""What a trainer promises: a function, a class or a script."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vega.report.records import Metrics
from vega.testing.trials import finished, one_trial
from vega.trainer.job import Ending, Role, Stopped

_EPOCHS = 3


class TrainerContract:
    """Set `step` to the sections that it needs, `objective` to a metric that it gives, and perhaps the flat `hps`."""

    step: Mapping[str, Any]
    objective = "accuracy"
    hps: Mapping[str, Any] = {}

    def run(self, folder: Path, **job: Any) -> tuple[Ending, dict[int, Metrics]]:
        objectives: Any = {self.objective: "max"}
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
